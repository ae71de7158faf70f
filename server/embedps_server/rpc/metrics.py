"""Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from embedps._core.errors import InvalidArgument
from embedps.v1.shard_pb2 import MethodStatus, ShardStatus
from embedps_server.config import Listener

_BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_TABLE_COUNTERS = {
    "hits": "Distinct ids of training lookups that had a row.",
    "misses": "Distinct ids of training lookups that had none.",
    "evictions": "Rows pushed out for lack of room.",
    "stale_gradients": "Gradients that were fenced.",
    "overflows": "Updates that were left out because the row would not have stayed finite.",
    "expired": "Rows that outlived the ttl.",
    "read_hits": "Distinct ids that were only read, and had a row.",
    "read_misses": "Distinct ids that were only read, and had none.",
}


class CallMetrics:
    """Calls served, for Prometheus and for `GetStatus`."""

    def __init__(self) -> None:
        self._seconds = Histogram(
            "embedps_call_seconds",
            "Time to serve a call.",
            ["method"],
            registry=None,
            buckets=_BUCKET_SECONDS,
        )
        self._ids = Counter("embedps_call_ids", "Distinct ids in calls.", ["method"], registry=None)
        # `labels` costs more than what is then done with its result.
        self._by_method: dict[str, tuple[Histogram, Counter]] = {}

    def observe(self, method: str, seconds: float, ids: int) -> None:
        if method not in self._by_method:
            self._by_method[method] = self._seconds.labels(method), self._ids.labels(method)
        histogram, counter = self._by_method[method]
        histogram.observe(seconds)
        counter.inc(ids)

    def totals(self) -> dict[str, MethodStatus]:
        values = {
            (sample.name, sample.labels["method"]): sample.value
            for family in (*self._seconds.collect(), *self._ids.collect())
            for sample in family.samples
        }
        return {
            method: MethodStatus(
                calls=int(calls),
                seconds=values["embedps_call_seconds_sum", method],
                ids=int(values.get(("embedps_call_ids_total", method), 0)),
            )
            for (name, method), calls in values.items()
            if name == "embedps_call_seconds_count"
        }

    def families(self, shard: str) -> Iterator[Metric]:
        for family in (*self._ids.collect(), *self._seconds.collect()):
            family.samples = [
                sample._replace(labels={"shard": shard, **sample.labels})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family


def labelled(
    name: str, meaning: str, labels: list[str], samples: list[tuple[list[str], float]], counts: bool = False
) -> Metric:
    family = (CounterMetricFamily if counts else GaugeMetricFamily)(f"embedps_{name}", meaning, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


def with_label(families: Iterable[Metric], name: str, value: str) -> Iterator[Metric]:
    for family in families:
        family.samples = [sample._replace(labels={**sample.labels, name: value}) for sample in family.samples]
        yield family


def gauge(name: str, meaning: str, value: float) -> Metric:
    return labelled(name, meaning, [], [([], value)])


def shard_metrics(status: ShardStatus, calls: CallMetrics, capacities: dict[int, int]) -> Iterator[Metric]:
    shard = str(status.index)

    def per_shard(name: str, meaning: str, value: float, counts: bool = False) -> Metric:
        return labelled(name, meaning, ["shard"], [([shard], value)], counts)

    def per_table(name: str, meaning: str, read: Callable[[Any], float], counts: bool = False) -> Metric:
        samples = [([shard, table.info.spec.name], read(table)) for table in status.tables]
        return labelled(name, meaning, ["shard", "table"], samples, counts)

    yield per_shard("memory_budget_bytes", "Memory that tables may take.", status.memory_budget)
    yield per_shard("journal_failing", "1 if the disk refuses writes.", bool(status.write_error))
    yield per_shard(
        "snapshot_stall_seconds",
        "The longest stall by a snapshot, checkpoint or clone.",
        status.longest_stall,
    )
    yield per_shard("snapshots", "Snapshots taken.", status.snapshots, counts=True)
    yield per_table("table_rows", "Resident rows.", lambda table: table.rows)
    yield per_table("table_bytes", "Memory in use.", lambda table: table.bytes)
    yield per_table("table_lost", "1 if the rows are gone.", lambda table: bool(table.lost))
    yield per_table(
        "table_capacity", "Rows that fit.", lambda table: capacities.get(table.info.incarnation, 0)
    )
    for name, meaning in _TABLE_COUNTERS.items():
        yield per_table(f"table_{name}", meaning, attrgetter(f"counters.{name}"), counts=True)
    yield from calls.families(shard)


def process_metrics(process: str) -> Iterator[Metric]:
    """CPU time, memory and the like, for a page that several processes share."""
    return with_label(ProcessCollector(registry=None).collect(), "process", process)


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
