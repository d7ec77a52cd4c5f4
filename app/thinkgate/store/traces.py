"""Stored traces, with their own retention and size cap.

A trace is written some time after its reply, and perhaps by another process than the one that deletes that reply.
So a deletion leaves a mark in the store, which refuses the trace if it comes later. No trace may wait longer than a
mark lasts.
"""

import re
import secrets
import time
from collections.abc import Sequence

import msgspec

from ..config.schema import MB, TraceConfig
from ..core.errors import ApiError, SetupError
from .owners import StoredOwners
from .records import TraceBackend, TraceRecord

_DAY = 86400
_MARK_LASTS = 3600  # seconds
_LONGEST_WAIT = _MARK_LASTS / 2  # the rest is for clocks that differ
_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def new_trace_key() -> str:
    return _first_key_at(time.time()) + secrets.token_hex(4)


def with_request(document: bytes) -> bytes:
    """A stored trace as its readers get it: with the client's body as JSON too, unless it was not JSON."""
    fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    try:
        request = msgspec.json.decode(msgspec.json.decode(fields["request_text"]), type=msgspec.Raw)
    except (ValueError, RecursionError):
        request = fields["request_text"]
    return msgspec.json.encode(fields | {"request": request})


class TraceStore:
    """The traces in a backend. `owners` are the ids of those whose traces the caller may read, or None for all."""

    def __init__(self, backend: TraceBackend | None, config: TraceConfig, stored_owners: StoredOwners) -> None:
        if backend is None and config.keep != "none":
            raise SetupError("traces are kept in the store, so they do not go with `store: none`")
        self._backend, self.config = backend, config
        self._stored_owners = stored_owners
        self._max_bytes, self._unswept = int(config.max_mb * MB), 0

    async def save(self, record: TraceRecord) -> None:
        assert self._backend
        if len(record.document) > self._max_bytes:
            raise ApiError(413, "It is larger than traces.max_mb.")
        if record.key < _first_key_at(time.time() - _LONGEST_WAIT):
            raise ApiError(503, "It waited too long to be written.")
        await self._backend.save(record)
        self._unswept += len(record.document)
        if self._unswept > self._max_bytes // 100:
            self._unswept = 0
            await self._sweep(self._backend)

    async def keys(self, name: str, owners: Sequence[str] | None) -> list[str]:
        """The traces of a request's id, a reply's id or a trace's own key, the newest first."""
        if not (self._backend and _ID.fullmatch(name)):
            return []
        found = [
            key for owner in ((None,) if owners is None else owners) for key in await self._backend.keys(name, owner)
        ]
        return sorted({key for key in found if key >= self._since()}, reverse=True)

    async def document(self, name: str, owners: Sequence[str] | None) -> bytes:
        keys = await self.keys(name, owners)
        if self._backend and keys and (document := await self._backend.document(keys[0])):
            return document
        raise _missing(name)

    async def summaries(self, owners: Sequence[str], after: str | None, limit: int) -> list[bytes]:
        """The newest first. With `after`, only those that are older than the trace of that name."""
        if not (bounds := await self.keys(after, owners) if after else ["~"]):
            raise _missing(after or "")
        found: list[tuple[str, bytes]] = []
        for owner in owners:
            found += await self._backend.summaries(owner, self._since(), bounds[-1], limit) if self._backend else ()
        return [summary for _, summary in sorted(found, reverse=True)[:limit]]

    async def delete(self, reply_id: str) -> None:
        """Deletes the trace of a reply, whether or not it has been written yet."""
        if self._backend and (self.config.keep != "none" or self._backend.exists()):
            now = time.time()
            await self._backend.delete(reply_id, now, now - _MARK_LASTS)
            await self._backend.erase_deleted()

    async def tidy(self) -> None:
        """Removes what has expired, even if no traces are recorded any more."""
        if self._backend:
            await self._sweep(self._backend)
            await self._backend.erase_deleted()

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()

    async def _sweep(self, backend: TraceBackend) -> None:
        has_more = True
        while has_more:
            sweep = await backend.sweep(self._since(), self._max_bytes)
            self._stored_owners.log_evictions(sweep, "traces", "traces.max_mb")
            has_more = sweep.has_more

    def _since(self) -> str:
        return _first_key_at(max(time.time() - self.config.retention_days * _DAY, 0))


def _first_key_at(seconds: float) -> str:
    return f"trace_{int(seconds * 1e6):014x}"


def _missing(name: str) -> ApiError:
    message = f"No trace has the id '{name[:200]}'. It may have expired, or `traces:` may not keep such a request."
    return ApiError(404, message, code="trace_not_found")
