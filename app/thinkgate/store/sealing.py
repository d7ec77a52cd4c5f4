"""Names and encrypts a thought, the reasoning of one reply, so that only the whole conversation can find or open it.

    secret = SHA-256 of the owner, the model, and every turn up to and with the reply, without reasoning
    name   = the first 16 bytes of BLAKE2b(secret)     the store has this,
    key    = its last 32 bytes                         and never this
    sealed = nonce + AES-GCM(key, nonce, thought)

What is hashed of a turn is what survives a client. So a reply that comes back respelt has the same secret, and one
that was edited, or that follows an edit, has another.
"""

import hashlib
import secrets
from dataclasses import dataclass, field

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ..core.deadline import check_time
from ..core.errors import ApiError
from ..core.json import check_size
from ..core.request import MediaPart, Part, TextPart, Turn

_NONCE_SIZE = 12
_NAME_SIZE = 16
_KEY_SIZE = 32
_WHITESPACE = b" \t\r\n"
_ENCODER = msgspec.msgpack.Encoder()


@dataclass(frozen=True, slots=True)
class Seal:
    """Opens and closes the thought of one turn of one conversation."""

    name: str
    _key: bytes = field(repr=False)

    def close(self, thought: str) -> bytes:
        nonce = secrets.token_bytes(_NONCE_SIZE)
        return nonce + AESGCM(self._key).encrypt(nonce, thought.encode(), None)

    def open(self, sealed: bytes) -> str:
        """The thought, or "" if what was stored has been damaged."""
        try:
            return AESGCM(self._key).decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], None).decode()
        except (InvalidTag, ValueError):
            return ""


class HistoryHash:
    """A running hash of one owner's conversation with one model. Each turn is read once."""

    def __init__(self, owner_id: str, model: str) -> None:
        self._hash = hashlib.sha256(_ENCODER.encode(["thinkgate thought", owner_id, model]))

    def add(self, turn: Turn) -> None:
        self._hash.update(_essence(turn))

    def seal(self) -> Seal:
        """The seal of the turn that was added last."""
        return _seal(self._hash.digest())

    def seal_of_reply(self, reply: Turn) -> Seal:
        """The seal that a reply would have if it were added. Each choice of a request follows the same history."""
        branch = self._hash.copy()
        branch.update(_essence(reply))
        return _seal(branch.digest())


def _seal(secret: bytes) -> Seal:
    derived = hashlib.blake2b(secret).digest()
    return Seal(derived[:_NAME_SIZE].hex(), derived[-_KEY_SIZE:])


def _essence(turn: Turn) -> bytes:
    """What identifies a turn. It is one MessagePack value, so no text can pass for the end of a turn."""
    check_time()
    if turn.role != "assistant":
        return _ENCODER.encode([turn.role, turn.call_id, [_essence_of_part(part) for part in turn.content]])
    # Clients trim a reply's text, and join its parts with one separator or another.
    text = "".join(part.text for part in turn.content if isinstance(part, TextPart))
    letters = text.strip().encode().translate(None, _WHITESPACE)
    calls = [(call.id, call.name, _canonical(call.arguments)) for call in turn.calls]
    return _ENCODER.encode([turn.role, letters, calls])


def _essence_of_part(part: Part) -> object:
    if isinstance(part, TextPart):
        return part.text
    if isinstance(part, MediaPart):
        return [part.medium, part.url]
    return ["image", part.url]


def _canonical(arguments: str) -> bytes:
    """A call's arguments in one spelling, whatever their spacing, escapes and order of keys."""
    check_time()
    text = arguments.strip().encode() or b"{}"
    try:
        check_size(text, "A call")
        return msgspec.json.encode(_ARGUMENTS.decode(text), order="sorted")
    except (ApiError, ValueError, RecursionError):  # What cannot be read has only the spelling that it came in.
        return text


def _number(text: str) -> float | int:
    """JavaScript has one kind of number, and writes 1.0 as 1."""
    value = float(text)
    if value.is_integer():
        return int(value)
    return value


_ARGUMENTS = msgspec.json.Decoder(float_hook=_number)
