"""Prometheus metrics."""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from embedps._errors import InvalidArgument
from embedps.v1.shard_pb2 import MethodStatus, ShardStatus
from embedps_server.service.config import Listener

_BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, float("inf"))
_TABLE_COUNTERS = {
    "hits": "Distinct ids of training lookups that had a row.",
    "misses": "Distinct ids of training lookups that had none.",
    "evictions": "Rows pushed out for lack of room.",
    "stale_gradients": "Gradients that were fenced.",
}


@dataclass
class _Method:
    seconds: float = 0.0
    ids: int = 0
    buckets: list[int] = field(default_factory=lambda: [0] * len(_BUCKET_SECONDS))


class CallMetrics:
    """Calls served, for Prometheus and for `GetStatus`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.methods: dict[str, _Method] = {}

    def observe(self, method: str, seconds: float, ids: int) -> None:
        with self._lock:
            if method not in self.methods:
                self.methods = self.methods | {method: _Method()}
            totals = self.methods[method]
            totals.seconds += seconds
            totals.ids += ids
            totals.buckets[bisect.bisect_left(_BUCKET_SECONDS, seconds)] += 1

    def totals(self) -> dict[str, MethodStatus]:
        return {
            name: MethodStatus(calls=sum(each.buckets), seconds=each.seconds, ids=each.ids)
            for name, each in self.methods.items()
        }


def _family(
    kind: Any, name: str, meaning: str, labels: list[str], samples: list[tuple[list[str], float]]
) -> Metric:
    family = kind(f"embedps_{name}", meaning, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


def gauge(name: str, meaning: str, value: float) -> Metric:
    return _family(GaugeMetricFamily, name, meaning, [], [([], value)])


def shard_metrics(status: ShardStatus, calls: CallMetrics, capacities: dict[int, int]) -> Iterator[Metric]:
    shard = str(status.index)

    def per_shard(kind: Any, name: str, meaning: str, value: float) -> Metric:
        return _family(kind, name, meaning, ["shard"], [([shard], value)])

    def per_table(kind: Any, name: str, meaning: str, read: Callable[[Any], float]) -> Metric:
        samples = [([shard, table.info.spec.name], read(table)) for table in status.tables]
        return _family(kind, name, meaning, ["shard", "table"], samples)

    gauges, counters = GaugeMetricFamily, CounterMetricFamily
    yield per_shard(gauges, "memory_budget_bytes", "Memory that tables may take.", status.memory_budget)
    yield per_shard(gauges, "journal_failing", "1 if the last append failed.", bool(status.write_error))
    yield per_shard(
        gauges, "snapshot_stall_seconds", "The longest stall by a snapshot.", status.longest_stall
    )
    yield per_shard(counters, "snapshots", "Snapshots taken.", status.snapshots)
    yield per_table(gauges, "table_rows", "Resident rows.", lambda table: table.rows)
    yield per_table(gauges, "table_bytes", "Memory in use.", lambda table: table.bytes)
    yield per_table(gauges, "table_lost", "1 if the rows are gone.", lambda table: bool(table.lost))
    yield per_table(
        gauges, "table_capacity", "Rows that fit.", lambda table: capacities.get(table.info.incarnation, 0)
    )
    for name, meaning in _TABLE_COUNTERS.items():
        yield per_table(counters, f"table_{name}", meaning, lambda table: getattr(table.counters, name))  # noqa: B023
    ids = [([shard, name], float(each.ids)) for name, each in calls.methods.items()]
    yield _family(counters, "call_ids", "Distinct ids in calls.", ["shard", "method"], ids)
    latency = HistogramMetricFamily(
        "embedps_call_seconds", "Time to serve a call.", labels=["shard", "method"]
    )
    bounds = [*map(str, _BUCKET_SECONDS[:-1]), "+Inf"]
    for name, each in calls.methods.items():
        buckets = list(zip(bounds, itertools.accumulate(each.buckets), strict=True))
        latency.add_metric([shard, name], buckets, each.seconds)
    yield latency


@dataclass(eq=False)
class _Collector:
    collect: Callable[[], Iterator[Metric]]


def serve_metrics(listener: Listener, collect: Callable[[], Iterator[Metric]]) -> Callable[[], None]:
    """Serve /metrics if the listener has a port for it. Returns the function that stops it."""
    if listener.metrics_port is None:
        return lambda: None
    registry = CollectorRegistry()
    registry.register(_Collector(collect))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(listener.metrics_port, listener.host, registry)
    except OSError as error:
        raise InvalidArgument(
            f"cannot serve metrics on port {listener.metrics_port}: {error.strerror}"
        ) from error

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop
