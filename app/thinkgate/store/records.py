"""What a store keeps, and what a backend must do with it, whether that is SQLite or Redis.

A conversation is a chain of nodes, one for each item. A node's key is a hash of its parent's key and its item, so
conversations that begin alike share their nodes, and storage grows linearly even if a client resends all history.

A response also repeats its request's settings, such as the tools, which an agent sends unchanged at every turn.
The long ones are taken out of its document, and form a second chain. So they too are stored once.

A backend knows nothing of JSON or of API keys. It is given bytes, under ids that have their owner's id in front.
How those ids and the nodes' keys are made is part of the stored format, and must not change within a version.
"""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from msgspec import Raw
from msgspec.json import decode, encode

from ..core.deadline import check_time
from ..core.errors import ApiError, SetupError
from ..core.json import Json

VERSION = 1

_SETTINGS = ("tools", "text", "instructions")  # in a chain's order, so the one that changes least comes first
_LONG_SETTING = 1024  # bytes


@dataclass(frozen=True, slots=True)
class Node:
    """One item of a conversation, linked to the item before it."""

    key: str
    parent: str  # "" for the first
    item_id: str  # with its owner; "" for an item that has no id
    body: bytes


@dataclass(frozen=True, slots=True)
class ResponseRecord:
    """One response, with its two chains."""

    id: str  # with its owner
    created: float
    document: bytes
    conversation: list[Node]  # all of it, the response's own output included
    settings: list[Node]  # the long ones that were taken out of the document


@dataclass(frozen=True, slots=True)
class Sweep:
    """What one round of removals did.

    It removes what has expired. Then, while there is too much, it evicts the oldest record of the owner who holds most.
    It stops at the newest record of all, which its client has only just been told of.
    """

    has_more: bool
    evicted_from: list[str]  # the owner of each record that went before its time


class StoreBackend(Protocol):
    """A place to keep responses. What is older than `since` has expired. Any method may raise StoreUnavailable."""

    place: str  # its file or its server, for the operator

    async def check(self) -> None:
        """Raises if the store cannot be reached, or has a newer schema."""

    async def try_writing(self, size: int) -> None:
        """Writes that many bytes, and removes them again."""

    async def save(self, response: ResponseRecord) -> None: ...

    async def has(self, response_id: str, since: float) -> bool: ...

    async def document(self, response_id: str, since: float) -> list[bytes] | None:
        """The response's document, followed by the body of each node of its settings."""

    async def chain(self, response_id: str, since: float) -> list[tuple[str, bytes]] | None:
        """The key and the body of each node up to the end of the response, the first one first."""

    async def bodies(self, keys: list[str]) -> list[bytes | None]:
        """The body of each of these nodes, or None for one that has gone."""

    async def item(self, item_id: str) -> bytes | None:
        """The body of the earliest node with this id. A client may have sent the item back with parts left out."""

    async def delete(self, response_id: str) -> None:
        """Also removes the nodes that no other response needs."""

    async def sweep(self, since: float, max_bytes: int) -> Sweep: ...

    async def adopt(self, former: str, owner: str) -> str:
        """Gives a former owner's id to this owner, unless another has it already. Says which owner has it."""

    async def former_owners(self) -> dict[str, str]:
        """The owner that each former one has become."""

    async def erase_deleted(self) -> None:
        """Takes what has been deleted off the disk: now, or as soon as no other program reads it."""

    async def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class TraceRecord:
    """One trace. Its key is unique, and keys sort by time. Its `names` are the ids of its request and its reply."""

    key: str
    owner: str
    names: tuple[str, str]
    summary: bytes
    document: bytes


class TraceBackend(Protocol):
    """A place to keep traces. `since` is the first key that has not expired."""

    async def save(self, record: TraceRecord) -> None:
        """Saves nothing if its reply is marked as deleted."""

    async def keys(self, name: str, owner: str | None) -> list[str]:
        """The keys of up to 100 traces that have this key or name. With None, they may be of any owner."""

    async def document(self, key: str) -> bytes | None: ...

    async def summaries(self, owner: str, since: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        """Keys and summaries, the newest first."""

    async def delete(self, reply_id: str, now: float, marks_since: float) -> None:
        """Removes the reply's trace, and marks the reply as deleted. Marks from before `marks_since` are dropped."""

    def exists(self) -> bool:
        """False if no trace was ever kept here."""

    async def sweep(self, since: str, max_bytes: int) -> Sweep: ...

    async def erase_deleted(self) -> None:
        """As a `StoreBackend`'s."""

    async def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class SealedThought:
    """The reasoning of one reply, encrypted. Its id has its owner's in front."""

    id: str
    used: float  # when it was saved, or last renewed
    sealed: bytes


class ThoughtBackend(Protocol):
    """A place to keep thoughts. One that was last used before `since` has expired, and the oldest is evicted first."""

    is_shared: bool  # another process is known to use it, or may

    async def save(self, thoughts: list[SealedThought]) -> None:
        """Each replaces any thought that has its id."""

    async def find(self, ids: list[str], since: float, most_bytes: int) -> list[SealedThought]:
        """Those that are there, in the order of the ids, up to the first that would go beyond `most_bytes`."""

    async def renew(self, ids: list[str], now: float) -> None: ...

    async def sweep(self, since: float, max_bytes: int) -> Sweep: ...

    async def close(self) -> None: ...


def owned(owner: str, name: str) -> str:
    """An id as a backend is given it."""
    return f"{owner}:{name}"


def owner_of(owned_name: str) -> str:
    return owned_name.partition(":")[0]


def chain_of(owner: str, items: list[Json]) -> list[Node]:
    """A conversation's nodes. The owner is part of each hash, so two owners never share one."""
    nodes: list[Node] = []
    parent = ""
    for item in items:
        check_time()
        body = encode(item)
        key = hashlib.sha256(f"{owner}:{parent}:".encode() + body).hexdigest()[:32]
        item_id = ""
        if isinstance(item.get("id"), str):
            item_id = owned(owner, item["id"])
        nodes.append(Node(key, parent, item_id, body))
        parent = key
    return nodes


def record_of(owner: str, items: list[Json], response: Json, now: float) -> ResponseRecord:
    """`items` are the conversation that led to the response."""
    document = dict(response)
    long_settings: list[Json] = []
    for name in _SETTINGS:
        value = encode(response.get(name))
        if len(value) >= _LONG_SETTING:
            long_settings.append({name: Raw(value)})
            document[name] = None  # It keeps its place among the fields.
    return ResponseRecord(
        id=owned(owner, response["id"]),
        created=now,
        document=encode(document),
        conversation=chain_of(owner, items + response["output"]),
        settings=chain_of(owner, long_settings),
    )


def whole_document(pieces: list[bytes]) -> bytes:
    """A response as its client got it, from its stored document and the nodes of its settings."""
    if len(pieces) == 1:
        return pieces[0]
    fields: dict[str, Raw] = {}
    for piece in pieces:
        fields |= decode(piece, type=dict[str, Raw])
    return encode(fields)


class StoreUnavailable(ApiError):
    """A backend that cannot be used now. Its `reason` names a file or a server, so only the operator is told it."""

    def __init__(self, reason: object) -> None:
        message = (
            "The response store is unavailable, and the gateway's log says why. "
            "A request with store: false does not need it."
        )
        super().__init__(503, message, code="store_unavailable")
        self.reason = str(reason)


def check_version(found: int, where: str) -> None:
    """Refuses a store that a later release has written."""
    if found > VERSION:
        raise SetupError(
            f"{where} has schema version {found}, and this thinkgate knows only up to {VERSION}. "
            "Upgrade thinkgate, or point `store:` somewhere else"
        )
