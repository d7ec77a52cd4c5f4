"""Writes traces in the background. Nothing here can delay or fail a request: at worst, a trace is lost and logged."""

import asyncio
import logging
import time
from collections import deque

from msgspec import Struct, convert
from msgspec.json import encode

from ..core.context import Owner
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..core.limits import offload
from ..core.trace import Problem, Report, Trace, TraceFacts
from ..pipeline.recording import Recording
from ..store.records import TraceRecord
from ..store.responses import Store, new_trace_key
from .log import RequestLog

log = logging.getLogger("thinkgate")
_MOST_WAITING = 128 * 2**20  # bytes
_LEAST_SIZE = 50_000  # what any waiting trace counts for
_BUSY = 100  # with more traces waiting, calls are not checked against their schemas
_FLUSH_SECONDS, _WARN_EVERY = 5.0, 60.0


class _Waiting(Struct):
    """A request that has ended, and may get a trace."""

    facts: TraceFacts
    owner: Owner
    api_key: str
    body: bytes
    error: str
    recording: Recording | None
    size: int


class Tracer:
    """The queue of one process's traces."""

    def __init__(self, store: Store) -> None:
        self._store = store.traces
        self._owners = store.owners
        self.is_on = store.traces.config.keep != "none"
        self._queue = deque[_Waiting]()
        self._size, self._lost, self._warned_at = 0, 0, -_WARN_EVERY
        self._writing: asyncio.Task[None] | None = None

    def add(self, entry: RequestLog, line: Json) -> None:
        assert entry.body is not None and entry.owner
        recording, facts = None, {**line, "trace_id": new_trace_key(), "route": entry.route}
        if entry.generation:
            recording, facts = entry.generation.recording, facts | entry.generation.preparation.facts()
        size = _LEAST_SIZE + len(entry.body) + (recording.size if recording else 0)
        if self._queue and self._size + size > _MOST_WAITING:
            self._lose("The store cannot keep up.")
            return
        api_key = entry.api_key.decode("latin-1")
        typed = convert(facts, TraceFacts)
        self._queue.append(_Waiting(typed, entry.owner, api_key, entry.body, entry.error_message, recording, size))
        self._size += size
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_all())

    async def flush(self) -> None:
        if self._writing and (await asyncio.wait([self._writing], timeout=_FLUSH_SECONDS))[1]:
            self._writing.cancel()
            log.warning("warning: %d traces were still unwritten at shutdown", len(self._queue))

    async def _write_all(self) -> None:
        while self._queue:
            try:
                await self._write(self._queue[0])
            except (ApiError, SetupError) as error:
                self._lose(str(error))
            except Exception:
                log.exception("the trace of %s failed", self._queue[0].facts.id)
            self._size -= self._queue.popleft().size

    async def _write(self, waiting: _Waiting) -> None:
        recording = waiting.recording
        problems: list[Problem] = []
        if recording:
            problems = await recording.problems(checks_calls=len(self._queue) < _BUSY)
        if waiting.error:
            problems.append(Problem(kind="error", message=waiting.error))
        if not problems and self._store.config.keep != "all":
            return
        if recording:
            report = await recording.report(problems)
        else:
            report = Report.of_refusal(problems)
        owner_id = await self._owners.id_of(waiting.owner)
        await self._store.save(await offload(waiting.size, lambda: _record(waiting, owner_id, report)))

    def _lose(self, reason: str) -> None:
        self._lost += 1
        if time.monotonic() - self._warned_at >= _WARN_EVERY:
            log.warning("warning: a trace was not kept, which makes %d so far. %s", self._lost, reason)
            self._warned_at = time.monotonic()


def _record(waiting: _Waiting, owner_id: str, report: Report) -> TraceRecord:
    facts = waiting.facts
    trace = Trace(facts, report, waiting.body.decode(errors="replace"))
    summary = encode(trace.summary())
    document = trace.encode(hidden_key=waiting.api_key)
    return TraceRecord(facts.trace_id, owner_id, (facts.id, facts.reply_id), summary, document)
