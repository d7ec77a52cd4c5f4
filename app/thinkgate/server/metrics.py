"""Prometheus metrics. With several workers they live in shared files, so that any worker can report the total."""

import os
from functools import cache
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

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
