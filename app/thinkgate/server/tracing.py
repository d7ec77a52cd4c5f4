"""Writes traces in the background, from bounded queues.

Each owner has a queue of its own, since a trace can wait long for the check of a costly schema.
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
from ..store.records import StoreUnavailable, TraceRecord
from ..store.responses import Store
from ..store.traces import new_trace_key
from .log import CLIENT_LEFT, RequestLog
from .questions import last_question

log = logging.getLogger("thinkgate")

_MOST_WAITING = 128 * 2**20  # bytes
_LEAST_SIZE = 50_000  # the bytes that any waiting trace counts for
_BUSY_QUEUE = 100  # with more of an owner's traces waiting, calls are not checked against their schemas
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
        summary = encode(trace.summary(last_question(self.body), hidden_key=self.api_key))
        document = trace.encode(hidden_key=self.api_key)
        return TraceRecord(facts.trace_id, owner_id, (facts.id, facts.reply_id), summary, document)


class _Queue:
    """One owner's traces. The first is the one that is being written."""

    def __init__(self) -> None:
        self.traces = deque[_WaitingTrace]()
        self.size = 0  # in bytes


class Tracer:
    """The queues of one process's traces."""

    def __init__(self, store: Store) -> None:
        self._traces = store.traces
        self._owners = store.owners
        self.is_on = store.traces.config.keep != "none"
        self._queues: dict[str, _Queue] = {}  # by the id of each owner that has traces waiting
        self._writers: set[asyncio.Task[None]] = set()  # one for each queue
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

        facts = TraceFacts(**fields, trace_id=new_trace_key(), route=request.route)
        waiting = _WaitingTrace(facts, owner, api_key.decode("latin-1"), body, request.error_message, recording, size)
        if owner.id not in self._queues:
            self._queues[owner.id] = _Queue()
            # The task inherits this request's context, so its checks count against this owner's share of processes.
            writer = asyncio.create_task(self._write_all(owner.id))
            self._writers.add(writer)
            writer.add_done_callback(self._writers.discard)
        queue = self._queues[owner.id]
        queue.traces.append(waiting)
        queue.size += size
        self._make_room()

    async def flush(self) -> None:
        """Gives the traces that wait a few seconds to be written, at shutdown."""
        if not self._writers:
            return
        _, unfinished = await asyncio.wait(self._writers, timeout=_FLUSH_SECONDS)
        for writer in unfinished:
            writer.cancel()
        if unfinished:
            count = sum(len(queue.traces) for queue in self._queues.values())
            log.warning("warning: %d traces were still unwritten at shutdown", count)

    def _make_room(self) -> None:
        """While too much waits, the owner who holds most loses its newest trace. One that is being written stays."""
        while sum(queue.size for queue in self._queues.values()) > _MOST_WAITING:
            backlogs = [queue for queue in self._queues.values() if len(queue.traces) > 1]
            if not backlogs:
                return
            largest = max(backlogs, key=lambda queue: queue.size)
            largest.size -= largest.traces.pop().size
            self._lose("The store cannot keep up.")

    async def _write_all(self, owner_id: str) -> None:
        queue = self._queues[owner_id]
        while queue.traces:
            waiting = queue.traces[0]  # it counts as waiting until it has been written
            try:
                await self._write(waiting, checks_calls=len(queue.traces) < _BUSY_QUEUE)
            except StoreUnavailable as error:
                self._lose(error.reason)
            except (ApiError, SetupError) as error:
                self._lose(str(error))
            except Exception:
                log.exception("the trace of %s failed", waiting.facts.id)
            queue.traces.popleft()
            queue.size -= waiting.size
        del self._queues[owner_id]

    async def _write(self, waiting: _WaitingTrace, *, checks_calls: bool) -> None:
        recording = waiting.recording
        problems: list[Problem] = []
        if recording:
            problems = await recording.problems(checks_calls=checks_calls)
        if waiting.error:
            problems.append(Problem(kind="error", message=waiting.error))
        if waiting.facts.status == CLIENT_LEFT:
            problems.append(_departure(waiting.facts))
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


def _departure(facts: TraceFacts) -> Problem:
    """The problem of a client that closed its connection. The gateway cannot tell a time-out from a user's Stop."""
    moment = "in the middle of the reply"
    if facts.first_token_ms is None:
        moment = "before the first token"
    message = f"The client left after {facts.ms / 1000:.1f} s, {moment}. It timed out, or its user stopped it."
    return Problem(kind="left", message=message)
