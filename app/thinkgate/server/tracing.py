"""Writes traces in the background, from a bounded queue.

Nothing here can delay or fail a request. At worst a trace is lost, and the log says so.
"""

import asyncio
import logging
import time
from collections import deque

from msgspec import Struct, structs
from msgspec.json import encode

from ..core.context import Owner
from ..core.errors import ApiError, SetupError
from ..core.limits import offload
from ..core.trace import GenerationReport, LogLine, Problem, Trace, TraceFacts
from ..pipeline.recording import Recording
from ..store.records import TraceRecord
from ..store.responses import Store, new_trace_key
from .log import RequestLog

log = logging.getLogger("thinkgate")

_MOST_WAITING = 128 * 2**20  # bytes
_LEAST_SIZE = 50_000  # the bytes that any waiting trace counts for
_BUSY_QUEUE = 100  # with more traces waiting, calls are not checked against their schemas
_FLUSH_SECONDS = 5.0
_SECONDS_BETWEEN_WARNINGS = 60.0


class _WaitingTrace(Struct):
    """A request that has ended, and may get a trace."""

    facts: TraceFacts
    owner: Owner
    api_key: str  # to hide
    body: bytes
    error: str
    recording: Recording | None  # None if it was never rendered
    size: int

    def as_record(self, owner_id: str, report: GenerationReport) -> TraceRecord:
        facts = self.facts
        trace = Trace(facts, report, self.body.decode(errors="replace"))
        summary = encode(trace.summary())
        document = trace.encode(hidden_key=self.api_key)
        return TraceRecord(facts.trace_id, owner_id, (facts.id, facts.reply_id), summary, document)


class Tracer:
    """The queue of one process's traces."""

    def __init__(self, store: Store) -> None:
        self._traces = store.traces
        self._owners = store.owners
        self.is_on = store.traces.config.keep != "none"
        self._queue = deque[_WaitingTrace]()
        self._size = 0  # of all that waits, in bytes
        self._writing: asyncio.Task[None] | None = None
        self._lost = 0
        self._warned_at = -_SECONDS_BETWEEN_WARNINGS

    def add(self, request: RequestLog, line: LogLine, body: bytes, owner: Owner, api_key: bytes) -> None:
        """Queues a request that has ended. Whether it has a problem, and so gets a trace, is found out later."""
        fields = structs.asdict(line)
        recording = None
        if request.generation:
            fields |= request.generation.preparation.facts()
            recording = request.generation.recording
        size = _LEAST_SIZE + len(body)
        if recording:
            size += recording.size
        if self._queue and self._size + size > _MOST_WAITING:
            self._lose("The store cannot keep up.")
            return

        facts = TraceFacts(**fields, trace_id=new_trace_key(), route=request.route)
        waiting = _WaitingTrace(facts, owner, api_key.decode("latin-1"), body, request.error_message, recording, size)
        self._queue.append(waiting)
        self._size += size
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_all())

    async def flush(self) -> None:
        """Gives the traces that wait a few seconds to be written, at shutdown."""
        if self._writing is None:
            return
        await asyncio.wait([self._writing], timeout=_FLUSH_SECONDS)
        if not self._writing.done():
            self._writing.cancel()
            log.warning("warning: %d traces were still unwritten at shutdown", len(self._queue))

    async def _write_all(self) -> None:
        while self._queue:
            waiting = self._queue[0]  # it counts as waiting until it has been written
            try:
                await self._write(waiting)
            except (ApiError, SetupError) as error:
                self._lose(str(error))
            except Exception:
                log.exception("the trace of %s failed", waiting.facts.id)
            self._queue.popleft()
            self._size -= waiting.size

    async def _write(self, waiting: _WaitingTrace) -> None:
        recording = waiting.recording
        problems: list[Problem] = []
        if recording:
            problems = await recording.problems(checks_calls=len(self._queue) < _BUSY_QUEUE)
        if waiting.error:
            problems.append(Problem(kind="error", message=waiting.error))
        if not problems and self._traces.config.keep != "all":
            return
        if recording:
            report = await recording.report(problems)
        else:
            report = GenerationReport.of_refusal(problems)
        owner_id = await self._owners.id_of(waiting.owner)
        record = await offload(waiting.size, lambda: waiting.as_record(owner_id, report))
        await self._traces.save(record)

    def _lose(self, reason: str) -> None:
        self._lost += 1
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            log.warning("warning: a trace was not kept, which makes %d so far. %s", self._lost, reason)
            self._warned_at = time.monotonic()
