"""What ties an engine's requests to the client's request that caused them, in logs, traces and caches."""

import itertools
import re
import secrets
from contextvars import ContextVar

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
