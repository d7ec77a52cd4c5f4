"""What an operator sees of each request: one line in the log, and the Prometheus metrics.

Both are written once, when the request has ended. Neither holds an API key, or any text of a conversation.
"""

import logging
import os
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from msgspec import structs
from msgspec.json import encode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from ..core.errors import ApiError
from ..core.events import Usage
from ..core.trace import LogLine, TracedTokens
from ..pipeline.generation import Generation

log = logging.getLogger("thinkgate")
requests_log = logging.getLogger("thinkgate.requests")

CLIENT_LEFT = 499  # nginx's status for it
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # the variable that names where several workers keep their metrics
METRICS_PATH = "/metrics"

_PROBES = ("/health", "/ready", METRICS_PATH)  # these are asked often, and are logged only at the debug level
_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_MOST_IGNORED_FIELDS = 32  # to name in a line
_LONGEST_FIELD_NAME = 64
_LONGEST_NAME = 200  # of a path, a model or the field at fault


@dataclass(slots=True)
class RequestLog:
    """What is known about one request so far."""

    id: str
    method: str
    path: str  # as the client wrote it
    started: float = field(default_factory=time.monotonic)
    route: str = "other"  # the pattern that the path matched
    key_name: str = ""
    status: int = CLIENT_LEFT  # for a stream, how it ended and not how it began
    error_code: str = ""
    error_message: str = ""  # for a trace only, since it may quote the conversation
    param: str = ""
    engine_status: int | None = None
    asked_model: str = ""  # as the client wrote it
    model: str = ""
    reply_id: str = ""
    stream: bool = False
    generation: Generation | None = None  # once it is prepared
    restored_thoughts: int = 0
    relayed_usage: Usage = field(default_factory=Usage)
    first_token: float | None = None  # seconds after the start
    _failures: list[BaseException] = field(default_factory=list)

    @property
    def usage(self) -> Usage:
        if self.generation:
            return self.generation.usage
        return self.relayed_usage

    def record_first_token(self) -> None:
        self.first_token = time.monotonic() - self.started

    def record_failure(self, error: Exception) -> ApiError:
        """Notes why the request failed, and gives the error that its client may see."""
        self._failures.append(error)
        if not isinstance(error, ApiError):
            log.error("request %s failed", self.id, exc_info=error)
            error = ApiError(500, f"The gateway failed. Its log has the cause, under {self.id}.", code="internal_error")
        self.status = error.status
        self.error_code = error.code or ""
        self.error_message = error.message
        self.param = error.param or ""
        self.engine_status = error.engine_status
        return error

    def report(self, metrics: "Metrics") -> LogLine:
        """Counts the request in the metrics, logs its line, and gives that line."""
        line = self._line()
        metrics.count(self.route, line)
        if self.first_token is not None:
            metrics.first_token(self.model).observe(self.first_token)
        if self.path in _PROBES and self.status == 200:
            requests_log.debug(encode(line).decode())
        else:
            requests_log.info(encode(line).decode())
        return line

    def release(self) -> None:
        """Lets go of the conversation. The frames in an error's traceback would keep it until the next collection."""
        self.generation = None
        while self._failures:
            error = self._failures.pop()
            if error.__traceback__:
                error.__traceback__ = None
                self._failures += filter(None, (error.__cause__, error.__context__))

    def _line(self) -> LogLine:
        line = LogLine(
            time=round(time.time(), 3),
            id=self.id,
            method=self.method,
            path=self.path[:_LONGEST_NAME],
            status=self.status,
            ms=_milliseconds(time.monotonic() - self.started),
            key=self.key_name,
            error=self.error_code,
            param=self.param[:_LONGEST_NAME],
            engine_status=self.engine_status,
            model=self.model,
            restored_thoughts=self.restored_thoughts,
            reply_id=self.reply_id,
        )
        if self.asked_model != self.model:
            line.asked_model = self.asked_model[:_LONGEST_NAME]
        if self.model:
            usage = self.usage
            line.stream = self.stream
            line.tokens = TracedTokens(usage.prompt, usage.cached, usage.reasoning, usage.completion - usage.reasoning)
        if self.first_token is not None:
            line.first_token_ms = _milliseconds(self.first_token)
        if self.generation:
            _add_outcome(line, self.generation)
        return line


def _add_outcome(line: LogLine, generation: Generation) -> None:
    line.finish = generation.finish
    failed_calls = generation.failed_calls
    line.cut_calls = failed_calls.count("cut")
    line.malformed_calls = failed_calls.count("malformed")
    line.off_schema_calls = failed_calls.count("off_schema")
    for kind in generation.recoveries:
        line.recoveries[kind] = line.recoveries.get(kind, 0) + 1
    line.broken_loops = generation.broken_loops
    for name in generation.ignored_fields[:_MOST_IGNORED_FIELDS]:
        line.ignored_fields.append(name[:_LONGEST_FIELD_NAME])


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)


class Metrics:
    """The metrics of one server process. With several workers they live in shared files, so any can report the total.

    Each attribute gives a series by its labels. That is cached, since to look a series up costs more than to add to it.
    """

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        requests = Counter(
            "thinkgate_requests", "Finished requests", ["route", "model", "status", "key"], registry=registry
        )
        open_streams = Gauge(
            "thinkgate_open_streams",
            "Replies being generated",
            ["model"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        first_token = Histogram(
            "thinkgate_time_to_first_token_seconds",
            "Until the engine's first frame",
            ["model"],
            registry=registry,
            buckets=_SECONDS_BUCKETS,
        )
        tokens = Counter("thinkgate_tokens", "Tokens by kind", ["model", "kind", "key"], registry=registry)
        failed_calls = Counter(
            "thinkgate_failed_tool_calls", "Calls that went wrong", ["model", "reason"], registry=registry
        )
        recoveries = Counter("thinkgate_recoveries", "Slips that were read", ["model", "kind"], registry=registry)
        broken_loops = Counter("thinkgate_broken_loops", "Circling reasoning, closed", ["model"], registry=registry)
        thoughts = Counter(
            "thinkgate_thoughts", "Reasoning that was saved or looked for", ["model", "outcome"], registry=registry
        )

        self.open_streams = cache(open_streams.labels)
        self.first_token = cache(first_token.labels)
        self.thoughts = cache(thoughts.labels)
        self._requests = cache(requests.labels)
        self._tokens = cache(tokens.labels)
        self._failed_calls = cache(failed_calls.labels)
        self._recoveries = cache(recoveries.labels)
        self._broken_loops = cache(broken_loops.labels)

    def count(self, route: str, line: LogLine) -> None:
        """Adds a request that has ended."""
        self._requests(route, line.model, line.status, line.key).inc()
        if line.tokens is None:
            return
        for kind, count in structs.asdict(line.tokens).items():
            series = self._tokens(line.model, kind, line.key)  # it exists from now on, even at 0
            if count > 0:
                series.inc(count)
        failed_calls = {"cut": line.cut_calls, "malformed": line.malformed_calls, "off_schema": line.off_schema_calls}
        for reason, count in failed_calls.items():
            if count:
                self._failed_calls(line.model, reason).inc(count)
        for kind, count in line.recoveries.items():
            self._recoveries(line.model, kind).inc(count)
        if line.broken_loops:
            self._broken_loops(line.model).inc(line.broken_loops)

    def report(self) -> bytes:
        """The text for /metrics."""
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        _forget_dead_workers(Path(os.environ[SHARED_FOLDER]))
        shared = CollectorRegistry()
        multiprocess.MultiProcessCollector(shared)  # type: ignore[no-untyped-call]
        return generate_latest(shared)


def _forget_dead_workers(folder: Path) -> None:
    """Removes the gauges of workers that were killed, whose streams would otherwise count as open for ever."""
    if os.name != "posix":
        return
    for file in folder.glob("gauge_livesum_*.db"):
        pid = int(file.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)  # this sends no signal, and only asks whether the process exists
        except ProcessLookupError:
            file.unlink(missing_ok=True)
