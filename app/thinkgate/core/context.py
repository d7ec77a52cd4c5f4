"""Who a request is from, and how that follows it to the store and to the engine.

An owner's id is stored with its responses and traces, so the way in which it is derived must never change. What an
engine is told of the client's request is kept in context variables, so that no layer in between has to pass it on.
"""

import hashlib
import itertools
import re
import secrets
from collections.abc import Iterable
from contextvars import ContextVar

from msgspec import Struct

_TRACEPARENT = re.compile(rb"[\da-f]{2}-[\da-f]{32}-[\da-f]{16}-[\da-f]{2}(-[!-~]{0,200})?")

# The running request's id, and its `traceparent` header if it has a valid one.
_current: ContextVar[tuple[bytes, bytes] | None] = ContextVar("request", default=None)
_cache_scope: ContextVar[str] = ContextVar("cache_scope", default="")
_session_id: ContextVar[bytes] = ContextVar("session_id", default=b"")
_suffixes = itertools.count(secrets.randbits(24))  # Each process starts at another number.


class Owner(Struct, frozen=True):
    """Whom stored responses and traces belong to: a key's name, or else a key that has none.

    With no keys at all, everyone is the one owner whose id is empty.
    """

    id: str = ""
    name: str = ""
    former_ids: tuple[str, ...] = ()  # those that its keys would have with no name


def id_of_key(key: bytes) -> str:
    """The id of the owner that a key with no name is. The key cannot be read from it."""
    return hashlib.sha256(key).hexdigest()[:32]


def named_owner(name: str, key_ids: Iterable[str]) -> Owner:
    return Owner(f"name-{id_of_key(name.encode())}", name, tuple(key_ids))


def enter_request(request_id: str, traceparent: bytes, cache_scope: str = "") -> None:
    """Marks all that this task asks of an engine from now on. A `traceparent` that is not valid is dropped."""
    if traceparent and not _TRACEPARENT.fullmatch(traceparent):
        traceparent = b""
    _current.set((request_id.encode(), traceparent))
    _cache_scope.set(cache_scope)
    _session_id.set(b"")


def enter_session(session_id: bytes) -> None:
    """Names the conversation of all that this task asks of an engine from now on."""
    _session_id.set(session_id)


def cache_scope() -> str:
    """Whose share of an engine's prefix cache the running request may use. It is "" unless there are several owners.

    It also tells whose share of the processes for schemas the request may use.
    An owner has the same scope in every process, and no key can be read from it.
    It is no secret, so a value that a client sends must never stand in its place.
    """
    return _cache_scope.get()


def engine_headers() -> list[tuple[bytes, bytes]]:
    """The headers for one engine request. Its id gets a suffix, since vLLM refuses an id that is in use."""
    current = _current.get()
    if current is None:
        return []
    request_id, traceparent = current
    headers = [(b"x-request-id", b"%s-%x" % (request_id, next(_suffixes)))]
    if traceparent:
        headers.append((b"traceparent", traceparent))
    session_id = _session_id.get()
    if session_id:
        headers.append((b"x-session-id", session_id))
    return headers
