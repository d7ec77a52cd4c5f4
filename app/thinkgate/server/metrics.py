"""The Prometheus metrics. None holds an API key, or any text of a conversation."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain

from msgspec import structs
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from ..core.trace import LogLine

METRICS_PATH = "/metrics"

Snapshot = list[Metric]  # the values of all metrics at one moment
_Series = tuple[str, tuple[tuple[str, str], ...]]  # a name, and its labels

_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_REQUEST_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)

disable_created_metrics()  # type: ignore[no-untyped-call]  # The times at which series began cannot be added up.


class Metrics:
    """The metrics of one server process.

    Each attribute gives a series by its labels. That is cached, since to look a series up costs more than to add to it.
    """

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        requests = Counter(
            "thinkgate_requests", "Finished requests", ["route", "model", "status", "key"], registry=registry
        )
        open_streams = Gauge("thinkgate_open_streams", "Replies being generated", ["model"], registry=registry)
        request_seconds = Histogram(
            "thinkgate_request_seconds",
            "Until a request has ended",
            ["route", "model", "key"],
            registry=registry,
            buckets=_REQUEST_BUCKETS,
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
        self._request_seconds = cache(request_seconds.labels)
        self._tokens = cache(tokens.labels)
        self._failed_calls = cache(failed_calls.labels)
        self._recoveries = cache(recoveries.labels)
        self._broken_loops = cache(broken_loops.labels)

        # This gives the metrics of the whole gateway. A worker puts in its place a function that asks its parent.
        self.totals: Callable[[], Awaitable[Snapshot]] = self._own_totals

    def count(self, route: str, line: LogLine) -> None:
        """Adds a request that has ended."""
        self._requests(route, line.model, line.status, line.key).inc()
        self._request_seconds(route, line.model, line.key).observe(line.ms / 1000)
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

    def snapshot(self) -> Snapshot:
        return list(self._registry.collect())

    async def _own_totals(self) -> Snapshot:
        return self.snapshot()


def added_up(snapshots: Iterable[Snapshot]) -> Snapshot:
    """The metrics of several processes together. A gauge is added up too, since each counts things that are open."""
    families: dict[str, Metric] = {}
    totals: dict[str, dict[_Series, float]] = defaultdict(lambda: defaultdict(float))
    for family in chain.from_iterable(snapshots):
        families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            totals[family.name][sample.name, tuple(sample.labels.items())] += sample.value
    for name, family in families.items():
        for (sample_name, labels), value in totals[name].items():
            family.add_sample(sample_name, dict(labels), value)
    return list(families.values())


def without_gauges(snapshot: Snapshot) -> Snapshot:
    """What still holds of a process that has died."""
    return [family for family in snapshot if family.type != "gauge"]


def health_snapshot(engines: Mapping[str, bool], store: bool | None) -> Snapshot:
    """Whether each model's engine is up, and the store, unless there is none."""
    engine_up = GaugeMetricFamily("thinkgate_engine_up", "Whether the model's engine answers", labels=["model"])
    for name, is_up in engines.items():
        engine_up.add_metric([name], is_up)
    if store is None:
        return [engine_up]
    return [engine_up, GaugeMetricFamily("thinkgate_store_up", "Whether the store works", value=store)]


class Exposition:
    """A snapshot's series whose labels are to be shown, in Prometheus's text format."""

    def __init__(self, snapshot: Snapshot, is_shown: Callable[[Mapping[str, str]], bool]) -> None:
        self._snapshot = snapshot
        self._is_shown = is_shown

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """prometheus_client calls this."""
        for family in self._snapshot:
            shown = Metric(family.name, family.documentation, family.type)
            shown.samples = [sample for sample in family.samples if self._is_shown(sample.labels)]
            yield shown
