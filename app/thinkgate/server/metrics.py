"""The Prometheus metrics. None holds an API key, or any text of a conversation."""

import os
from functools import cache
from pathlib import Path

from msgspec import structs
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from ..core.trace import LogLine

METRICS_PATH = "/metrics"
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # the variable that names where several workers keep their metrics

_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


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
