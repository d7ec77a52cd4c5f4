"""Gives each request its log line and its metrics."""

import collections
import logging
import os
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from msgspec.json import encode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from ..core.context import Owner
from ..core.errors import ApiError
from ..core.events import Usage
from ..core.json import Json
from ..pipeline.generation import Generation

# Prometheus metrics. With several workers they live in shared files, so that any worker can report the total.

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The metrics of one server process."""

    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        self.requests = Counter(
            "thinkgate_requests", "Finished requests", ["route", "model", "status", "key"], registry=own
        )
        self.open_streams = Gauge(
            "thinkgate_open_streams", "Replies being generated", ["model"], registry=own, multiprocess_mode="livesum"
        )
        self.first_token = Histogram(
            "thinkgate_time_to_first_token_seconds",
            "Until the engine's first frame",
            ["model"],
            registry=own,
            buckets=_SECONDS,
        )
        self.tokens = Counter("thinkgate_tokens", "Tokens by kind", ["model", "kind", "key"], registry=own)
        self.failed_calls = Counter(
            "thinkgate_failed_tool_calls",
            "Calls that went wrong",
            ["model", "reason"],
            registry=own,
        )
        self.recoveries = Counter("thinkgate_recoveries", "Slips that were read", ["model", "kind"], registry=own)
        # Looking a series up by its labels costs more than adding to it.
        self.requests_of, self.tokens_of = cache(self.requests.labels), cache(self.tokens.labels)
        self.open_streams_of, self.first_token_of = cache(self.open_streams.labels), cache(self.first_token.labels)

    def report(self) -> bytes:
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        _forget_dead_workers(Path(os.environ[SHARED_FOLDER]))
        shared = CollectorRegistry()
        multiprocess.MultiProcessCollector(shared)  # type: ignore[no-untyped-call]
        return generate_latest(shared)


def _forget_dead_workers(folder: Path) -> None:
    """Removes the gauges of workers that were killed, whose streams would otherwise count as open for ever."""
    for file in folder.glob("gauge_livesum_*.db") if os.name == "posix" else ():
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)


log = logging.getLogger("thinkgate.requests")
CLIENT_LEFT = 499


@dataclass(slots=True)
class RequestLog:
    """What is known about one request so far. Its line holds no key, and no text of a conversation."""

    id: str
    method: str
    path: str
    started: float = field(default_factory=time.monotonic)
    owner: Owner | None = None  # None unless the client is let in
    api_key: bytes = field(default=b"", repr=False)
    body: bytes | None = field(default=None, repr=False)  # kept only for a trace
    route: str = ""
    status: int = CLIENT_LEFT  # for a stream, how it ended and not how it began
    error: str | None = None
    error_message: str = ""
    model: str = ""
    reply_id: str = ""
    stream: bool = False
    generation: Generation | None = None  # once it is prepared
    usage: Usage = field(default_factory=Usage)  # of a relayed request
    first_token: float | None = None
    _failures: list[BaseException] = field(default_factory=list)

    def record_failure(self, error: Exception) -> ApiError:
        """Notes why the request failed, and gives the error that its client may see."""
        self._failures.append(error)
        if not isinstance(error, ApiError):
            logging.getLogger("thinkgate").error("request %s failed", self.id, exc_info=error)
            error = ApiError(500, f"The gateway failed. Its log has the cause, under {self.id}.", code="internal_error")
        self.status, self.error, self.error_message = error.status, error.code, error.message
        return error

    def release(self) -> None:
        """Lets go of the conversation, which an idle connection or an error's traceback would keep in memory."""
        self.generation = self.body = None
        while self._failures:
            error = self._failures.pop()
            if error.__traceback__:
                error.__traceback__ = None
                self._failures += filter(None, (error.__cause__, error.__context__))

    def report(self, metrics: Metrics) -> Json:
        """Logs the request's line, and gives it."""
        model, key = self.model, self.owner.name if self.owner else ""
        line: Json = {"time": round(time.time(), 3), "id": self.id, "method": self.method, "path": self.path[:200]}
        line |= {"status": self.status, "ms": round((time.monotonic() - self.started) * 1000, 1)}
        metrics.requests_of(self.route, model, self.status, key).inc()
        if key:
            line["key"] = key
        if self.error:
            line["error"] = self.error
        if model:
            usage = self.generation.usage if self.generation else self.usage
            tokens = {"prompt": usage.prompt, "cached": usage.cached, "reasoning": usage.reasoning}
            tokens["answer"] = usage.completion - usage.reasoning
            line |= {"model": model, "stream": self.stream, "tokens": tokens}
            for kind, count in tokens.items():
                series = metrics.tokens_of(model, kind, key)  # it exists from now on, even at 0
                if count > 0:
                    series.inc(count)
            for reason in self.generation.failed_calls if self.generation else ():
                metrics.failed_calls.labels(model, reason).inc()
                line[f"{reason}_calls"] = line.get(f"{reason}_calls", 0) + 1
            for kind in self.generation.recoveries if self.generation else ():
                metrics.recoveries.labels(model, kind).inc()
                line.setdefault("recoveries", collections.Counter())[kind] += 1
        if self.reply_id:
            line["reply_id"] = self.reply_id
        if self.generation and (finish := self.generation.finish):
            line["finish"] = finish
        if self.generation and (ignored := self.generation.ignored_fields):
            line["ignored_fields"] = [name[:64] for name in ignored[:32]]
        if self.first_token is not None:
            metrics.first_token_of(model).observe(self.first_token)
            line["first_token_ms"] = round(self.first_token * 1000, 1)
        is_probe = self.path in ("/health", "/ready", "/metrics") and self.status == 200
        log.log(logging.DEBUG if is_probe else logging.INFO, encode(line).decode())
        return line
