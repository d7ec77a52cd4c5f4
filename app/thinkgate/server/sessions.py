"""Names a request's conversation, so that a router in front of several engines can keep it on one of them.

The engine gets that name in `x-session-id`. It is a hash, so it is always a valid header and tells nothing of the
client. The owner is part of the hash, so that one owner's names have no bearing on another's.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from ..core.context import Owner
from ..core.request import MediaPart, TextPart, Turn

# The common name, and those of Claude Code, Codex and opencode
_SESSION_HEADERS = (b"x-session-id", b"x-claude-code-session-id", b"session_id", b"session-id", b"x-session-affinity")

# The hash is taken on the event loop, so its input is bounded. Two conversations with one name only share an engine.
_MOST_PARTS = 64
_CHARACTERS_AT_EACH_END = 2048


def session_id(owner: Owner, headers: Mapping[bytes, bytes], cache_key: object, turns: Sequence[Turn] = ()) -> bytes:
    """The name, from the first there is of a session header, a `prompt_cache_key`, and the start of the conversation.

    It is empty for a request that has none of them.
    """
    evidence = _evidence(headers, cache_key, turns)
    if not evidence:
        return b""
    return hashlib.sha256(owner.id.encode() + b":" + evidence).hexdigest()[:32].encode()


def _evidence(headers: Mapping[bytes, bytes], cache_key: object, turns: Sequence[Turn]) -> bytes:
    for name in _SESSION_HEADERS:
        if headers.get(name):
            return headers[name]
    if cache_key and isinstance(cache_key, str):
        return _ends_of(cache_key).encode()
    texts = list(_opening_texts(turns))[-_MOST_PARTS:]
    return "\0".join(map(_ends_of, texts)).encode()


def _opening_texts(turns: Sequence[Turn]) -> Iterator[str]:
    """The conversation up to its first user message, which every later request repeats."""
    for turn in turns:
        yield turn.role
        for part in turn.content:
            if isinstance(part, TextPart):
                yield part.text
            elif isinstance(part, MediaPart):
                yield part.url
        if turn.role == "user":
            return


def _ends_of(text: str) -> str:
    return f"{len(text)}:{text[:_CHARACTERS_AT_EACH_END]}{text[-_CHARACTERS_AT_EACH_END:]}"
