"""The traces in a backend: how they are saved, found, listed and removed. Their keys sort by time."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.json import decode

from ..config.schema import MB, TraceConfig
from ..core.errors import ApiError, SetupError
from ..core.trace import TraceSummary
from .health import StoreHealth
from .owners import StoredOwners
from .records import TraceBackend, TraceRecord

_DAY = 86400
_SWEEPS_PER_CAP = 100
_MARK_LASTS = 3600  # seconds for which a deleted reply's trace is refused
_LONGEST_WAIT = _MARK_LASTS / 2  # The other half is for clocks that differ.
_TRACE_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_AFTER_EVERY_KEY = "~"
_SEARCH_BATCH = 500  # summaries that are read at once, which holds the event loop for about a millisecond
_MOST_BATCHES = 20  # for one page


@dataclass(frozen=True, slots=True)
class TraceFilter:
    """Which traces a listing has. A field that is left out asks for nothing."""

    since: float = 0  # in seconds since 1970
    until: float | None = None
    model: str = ""  # that answered, or that was asked for
    problem: str = ""  # a kind, or "any"
    text: str = ""  # in an id, the question, the problem or the error's code; case does not count

    @property
    def may_reject(self) -> bool:
        """Whether it asks for more than a span of time, which the keys alone give."""
        return bool(self.model or self.problem or self.text)

    def passes(self, stored_summary: bytes) -> bool:
        if not self.may_reject:
            return True
        trace = decode(stored_summary, type=TraceSummary)
        if self.model and self.model not in (trace.model, trace.asked_model):
            return False
        if self.problem and not trace.problems:
            return False
        if self.problem not in ("", "any", *trace.problems):
            return False
        searched = "\n".join((trace.id, trace.reply_id, trace.trace_id, trace.asked, trace.wrong, trace.error))
        return self.text.casefold() in searched.casefold()


@dataclass(frozen=True, slots=True)
class TracePage:
    """One page of a listing. The next one begins after `last_key`."""

    summaries: list[bytes]
    last_key: str | None
    has_more: bool


class TraceStore:
    """The traces in a backend, with their own retention and size cap.

    A trace is written some time after its reply, and perhaps by another process than the one that deletes that reply.
    So a deletion leaves a mark in the store, which refuses the trace if it comes later. No trace may wait longer than
    a mark lasts.

    `owners` are the ids of those whose traces the caller may read, or None for all.
    """

    def __init__(
        self, backend: TraceBackend | None, config: TraceConfig, stored_owners: StoredOwners, health: StoreHealth
    ) -> None:
        if backend is None and config.keep != "none":
            raise SetupError("traces are kept in the store, so they do not go with `store: none`")
        self.config = config
        self._backend = backend
        self._stored_owners = stored_owners
        self._health = health
        self._max_bytes = int(config.max_mb * MB)
        self._unswept = 0

    async def save(self, record: TraceRecord) -> None:
        assert self._backend
        if len(record.document) > self._max_bytes:
            raise ApiError(413, "It is larger than traces.max_mb.")
        if record.key < _first_key_at(time.time() - _LONGEST_WAIT):
            raise ApiError(503, "It waited too long to be written.")
        with self._health.watching_a_write():
            await self._backend.save(record)
        self._unswept += len(record.document)
        if self._unswept > self._max_bytes // _SWEEPS_PER_CAP:
            self._unswept = 0
            await self._sweep(self._backend)

    async def keys(self, name: str, owners: Sequence[str] | None) -> list[str]:
        """The traces of a request's id, a reply's id or a trace's own key, the newest first."""
        if not (self._backend and _TRACE_NAME.fullmatch(name)):
            return []
        found: set[str] = set()
        if owners is None:
            found.update(await self._backend.keys(name, None))
        else:
            for owner in owners:
                found.update(await self._backend.keys(name, owner))
        since = self._since()
        return sorted((key for key in found if key >= since), reverse=True)

    async def document(self, name: str, owners: Sequence[str] | None) -> bytes:
        """The newest trace of that name, as it is stored."""
        keys = await self.keys(name, owners)
        if self._backend and keys:
            document = await self._backend.document(keys[0])
            if document:
                return document
        raise _missing_trace(name)

    async def page(self, owners: Sequence[str], wanted: TraceFilter, after: str | None, limit: int) -> TracePage:
        """The newest that pass the filter. With `after`, only those that are older than every trace of that name.

        One call looks at a bounded number of traces. So a page may be short, or empty, and still have more after it.
        """
        since = max(self._since(), _first_key_at(wanted.since))
        before = _AFTER_EVERY_KEY
        if wanted.until is not None:
            before = _first_key_at(wanted.until)
        if after:
            keys = await self.keys(after, owners)
            if not keys:
                raise _missing_trace(after)
            before = min(before, keys[-1])

        batch_size = limit + 1
        if wanted.may_reject:
            batch_size = _SEARCH_BATCH
        shown: list[bytes] = []
        last_key = None  # of the last trace that was shown or passed over
        for _ in range(_MOST_BATCHES):
            batch = await self._summaries(owners, since, before, batch_size)
            for key, summary in batch:
                if wanted.passes(summary):
                    if len(shown) == limit:
                        return TracePage(shown, last_key, has_more=True)
                    shown.append(summary)
                last_key = key
            if len(batch) < batch_size:
                return TracePage(shown, last_key, has_more=False)
            before = batch[-1][0]
        return TracePage(shown, last_key, has_more=True)

    async def delete(self, reply_id: str) -> None:
        """Deletes the trace of a reply, whether or not it has been written yet."""
        if self._backend and (self.config.keep != "none" or self._backend.exists()):
            now = time.time()
            await self._backend.delete(reply_id, now, now - _MARK_LASTS)
            await self._backend.erase_deleted()

    async def sweep(self) -> None:
        """Removes what has expired, even if no traces are recorded any more."""
        if self._backend:
            await self._sweep(self._backend)
            await self._backend.erase_deleted()

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()

    async def _summaries(self, owners: Sequence[str], since: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        """The keys and summaries of all these owners together, the newest first."""
        found: list[tuple[str, bytes]] = []
        if self._backend:
            with self._health.watching():
                for owner in owners:
                    found += await self._backend.summaries(owner, since, before, limit)
        found.sort(reverse=True)
        return found[:limit]

    async def _sweep(self, backend: TraceBackend) -> None:
        has_more = True
        while has_more:
            sweep = await backend.sweep(self._since(), self._max_bytes)
            self._stored_owners.log_evictions(sweep, "traces", "traces.max_mb")
            has_more = sweep.has_more

    def _since(self) -> str:
        return _first_key_at(max(time.time() - self.config.retention_days * _DAY, 0))


def new_trace_key() -> str:
    """A key that is unique, and that sorts by its time."""
    return _first_key_at(time.time()) + secrets.token_hex(4)


def _first_key_at(seconds: float) -> str:
    return f"trace_{int(seconds * 1e6):014x}"


def _missing_trace(name: str) -> ApiError:
    message = f"No trace has the id '{name[:200]}'. It may have expired, or `traces:` may not keep such a request."
    return ApiError(404, message, code="trace_not_found")
