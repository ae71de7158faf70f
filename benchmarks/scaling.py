"""What a trainer notices of a third shard."""

import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import SOCKET, Bench
from benchmarks.harness.figures import Figure, at_least, at_most

_TRAINER = "benchmarks.contenders.steady_caller:SteadyTrainer"
_ROWS, _CALM_SECONDS = 10_000_000, 15.0


def third_shard(bench: Bench) -> Iterator[Figure]:
    """From 2 shards to 3 under the reference step, with a full table of 10 million rows."""
    site, workload = bench.new_cluster(), replace(bench.workload, capacity=bench.scaled(_ROWS))
    table, calm_seconds = site.full_table(workload), _CALM_SECONDS * bench.settings.scale
    trainer = bench.worker(_TRAINER, site.connection(SOCKET), table.name, workload)
    trainer.call("start")
    time.sleep(2 * calm_seconds)
    began = time.monotonic()
    result = site.client.scale(shards=3)
    ended = time.monotonic()
    time.sleep(calm_seconds)
    calls = trainer.call("stop")

    def speed(start: float, stop: float) -> float:
        return sum(start <= end < stop for _, end in calls) / (stop - start)

    before = speed(began - calm_seconds, began)
    yield Figure(
        "scaling takes", ended - began, "s", note=f"{result.rows:,} rows, and {result.dropped:,} dropped"
    )
    yield Figure("longest pause", max(end - start for start, end in calls if end > began), "s", at_most(2))
    yield Figure("speed meanwhile / before", speed(began, ended) / before, "x", at_least(1 / 3))
    yield Figure("speed afterwards / before", speed(ended, ended + calm_seconds) / before, "x")


CASES = [third_shard]
