"""Writes traces in the background. Nothing here can delay or fail a request: at worst, a trace is lost and logged."""

import asyncio
import logging
import time
from collections import deque
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from ..core.context import Owner
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..core.limits import offload
from ..pipeline.recording import Recording
from ..store.records import TraceRecord
from ..store.responses import Store, new_trace_key
from .log import RequestLog

log = logging.getLogger("thinkgate")
_MOST_WAITING = 128 * 2**20  # bytes
_LEAST_SIZE = 50_000  # what any waiting trace counts for
_BUSY = 100  # with more traces waiting, calls are not checked against their schemas
_SHORTEST_HIDDEN_KEY = 6  # a shorter one would be found in ordinary words
_FLUSH_SECONDS, _WARN_EVERY = 5.0, 60.0
_NO_GENERATION: Json = {"prompt": "", "raw": "", "engine_requests": [], "reply": None}


class _Waiting(Struct):
    """A request that has ended, and may get a trace."""

    facts: Json  # its log line, and more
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
        self._queue.append(_Waiting(facts, entry.owner, api_key, entry.body, entry.error_message, recording, size))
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
                log.exception("the trace of %s failed", self._queue[0].facts["id"])
            self._size -= self._queue.popleft().size

    async def _write(self, waiting: _Waiting) -> None:
        recording = waiting.recording
        problems = await recording.problems(checks_calls=len(self._queue) < _BUSY) if recording else []
        problems += [{"kind": "error", "message": waiting.error}] if waiting.error else []
        if problems or self._store.config.keep == "all":
            report = await recording.report(problems) if recording else _NO_GENERATION | {"problems": problems}
            owner_id = await self._owners.id_of(waiting.owner)
            await self._store.save(await offload(waiting.size, lambda: _record(waiting, owner_id, report)))

    def _lose(self, reason: str) -> None:
        self._lost += 1
        if time.monotonic() - self._warned_at >= _WARN_EVERY:
            log.warning("warning: a trace was not kept, which makes %d so far. %s", self._lost, reason)
            self._warned_at = time.monotonic()


def _record(waiting: _Waiting, owner_id: str, report: Json) -> TraceRecord:
    facts = waiting.facts
    texts = report | {"request_text": waiting.body.decode(errors="replace")}
    if len(waiting.api_key) >= _SHORTEST_HIDDEN_KEY:
        texts = _without(waiting.api_key, texts)
    summary = facts | {"problems": [*dict.fromkeys(problem["kind"] for problem in report["problems"])]}
    names = facts["id"], facts.get("reply_id", "")
    return TraceRecord(facts["trace_id"], owner_id, names, encode(summary), encode(facts | texts))


def _without(api_key: str, value: Any) -> Any:
    """A copy with stars for the key, which some clients repeat in the body."""
    if isinstance(value, dict):
        return {name: _without(api_key, member) for name, member in value.items()}
    if isinstance(value, list):
        return [_without(api_key, item) for item in value]
    return value.replace(api_key, "*" * len(api_key)) if isinstance(value, str) else value
