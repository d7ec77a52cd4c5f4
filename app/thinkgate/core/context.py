"""What ties an engine's requests to the client's request that caused them, in logs, traces and caches."""

import hashlib
import itertools
import re
import secrets
from collections.abc import Iterable
from contextvars import ContextVar

from msgspec import Struct

# Whom stored responses and traces belong to.


class Owner(Struct, frozen=True):
    """A key's name, or else a key that has none. With no keys at all, everyone is the one whose id is empty."""

    id: str = ""
    name: str = ""
    former_ids: tuple[str, ...] = ()  # those that its keys would have with no name


def id_of_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


def named_owner(name: str, key_ids: Iterable[str]) -> Owner:
    return Owner(f"name-{id_of_key(name.encode())}", name, tuple(key_ids))


_TRACEPARENT = re.compile(rb"[\da-f]{2}-[\da-f]{32}-[\da-f]{16}-[\da-f]{2}(-[!-~]{0,200})?")
_current: ContextVar[tuple[bytes, bytes] | None] = ContextVar("request", default=None)
_cache_scope: ContextVar[str] = ContextVar("cache_scope", default="")
_numbers = itertools.count(secrets.randbits(24))


def enter_request(request_id: str, traceparent: bytes, cache_scope: str = "") -> None:
    """Marks all that this task asks of an engine from now on. A `traceparent` that is not valid is dropped."""
    _current.set((request_id.encode(), traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else b""))
    _cache_scope.set(cache_scope)


def cache_scope() -> str:
    """Whose share of an engine's prefix cache the running request may use. It is "" unless there are several owners.

    An owner has the same scope in every process, and no key can be read from it.
    It is no secret, so a value that a client sends must never stand in its place.
    """
    return _cache_scope.get()


def engine_headers() -> list[tuple[bytes, bytes]]:
    """The headers for one engine request. Its id gets a suffix, since vLLM refuses an id that is in use."""
    if (current := _current.get()) is None:
        return []
    own_id = b"x-request-id", b"%s-%x" % (current[0], next(_numbers))
    return [own_id, (b"traceparent", current[1])] if current[1] else [own_id]
