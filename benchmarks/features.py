"""Many features, pooling and exports."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.harness import machine
from benchmarks.harness.bench import GB, TRANSPORTS, Bench
from benchmarks.harness.figures import Figure, Target, at_most
from benchmarks.harness.rounds import calling, training
from benchmarks.harness.workload import scramble

_VARIANTS = "benchmarks.contenders.variants"


def many_tables(bench: Bench) -> Iterator[Figure]:
    """26 features in 26 tables, against the same ids as one array in one table."""
    site, workload = bench.shared_cluster(), bench.workload
    share = replace(workload, capacity=workload.capacity // workload.features)
    workers = {}
    for transport in TRANSPORTS:
        tables = [site.full_table(share).name for _ in range(workload.features)]
        group = bench.worker(f"{_VARIANTS}:FeatureGroup", site.connection(transport), tables, workload)
        workers[f"26 tables, {transport}"] = group
        workers[f"1 table, {transport}"] = site.trainer(transport, workload)
    timings = bench.alternate({name: training(worker, workload.batch) for name, worker in workers.items()})
    yield from timings.times()
    for transport in TRANSPORTS:
        yield timings.time_ratio(f"26 tables, {transport}", f"1 table, {transport}", at_most(1.3))


def mean_pooling(bench: Bench) -> Iterator[Figure]:
    """A lookup of 2,048 lists of 50 ids: mean-pooled, against one row per id."""
    site = bench.shared_cluster()
    workload = replace(bench.workload, samples=bench.scaled(2048), features=50)
    contenders = {
        f"{name}, {transport}": training(
            site.trainer(transport, workload, pooling, kind=f"{_VARIANTS}:ListLookup"), workload.batch
        )
        for transport in TRANSPORTS
        for name, pooling in (("mean", "mean"), ("unpooled", None))
    }
    # Both fetch the same distinct rows, so the difference is small and takes many rounds to show.
    timings = bench.alternate(contenders, rounds=31)
    yield from timings.times()
    for transport in TRANSPORTS:
        yield timings.time_ratio(f"mean, {transport}", f"unpooled, {transport}", Target("<", 1))


def delta_export(bench: Bench) -> Iterator[Figure]:
    """A delta with a random 1% of 5 million rows, against a full export."""
    rows = bench.scaled(5e6)
    workload = replace(bench.workload, capacity=round(rows * 1.05))
    table = bench.shared_cluster().table(workload, rows)
    random = np.random.default_rng(0)
    latest = table.export()
    sizes = []

    def train() -> None:
        ids = scramble(random.choice(rows, rows // 100, replace=False))
        table.push_gradient(ids, np.ones((len(ids), workload.dim), np.float32))

    def export_delta() -> None:
        nonlocal latest
        latest = table.export(since=latest.cursor)
        sizes.append(len(latest.ids))

    contenders = {"delta": calling(export_delta, before=train), "full": calling(table.export)}
    timings = bench.alternate(contenders, rounds=5, steps=1, warmup=1)
    yield from timings.times()
    yield timings.time_ratio("delta", "full", at_most(0.1))
    wrong = max(abs(size - rows // 100) for size in sizes)
    yield Figure("rows too many or too few in a delta", wrong, target=at_most(0), is_check=True)


def export_memory(bench: Bench) -> Iterator[Figure]:
    """Peak resident memory that streaming a 1 GB export adds, in processes that have not exported yet."""
    site = bench.new_cluster()
    row_bytes = 8 + 4 * bench.workload.dim
    rows = bench.scaled(GB / row_bytes)
    table = site.table(replace(bench.workload, capacity=round(rows * 1.05)), rows)
    readers = {
        transport: bench.worker(f"{_VARIANTS}:ExportReader", site.connection(transport), table.name)
        for transport in TRANSPORTS
    }
    for reader in readers.values():
        reader.wait_until_built()
    machine.wait_until_idle()
    shards = site.shard_pids()
    before = {pid: machine.resident_bytes(pid) for pid in shards + [each.pid for each in readers.values()]}
    for transport, reader in readers.items():
        for pid in before:
            machine.reset_peak(pid)
        missing = abs(reader.call("stream") // row_bytes - rows)
        for side, pids in (("client", [reader.pid]), ("all shards", shards)):
            extra = sum(machine.peak_bytes(pid) - before[pid] for pid in pids)
            yield Figure(f"{side}, {transport}", extra / 1e6, "MB", Target("<", 200))
        yield Figure(f"rows too many or too few, {transport}", missing, target=at_most(0), is_check=True)


CASES = [many_tables, mean_pooling, delta_export, export_memory]
