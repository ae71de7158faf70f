"""How the step's time changes with the shape of the table, the batch and the cluster."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.contenders.peer_list import start_peer
from benchmarks.harness.bench import SHARED_MEMORY, TRANSPORTS, Bench
from benchmarks.harness.figures import Figure, at_most, median_of, not_run
from benchmarks.harness.rounds import Contender, training
from benchmarks.harness.worker import NotInstalled, Worker
from benchmarks.harness.workload import Workload, map_to_rows, numbered_ids

_VARIANTS = "benchmarks.contenders.variants"
_WARMUP, _STEPS = 5, 5


def eviction(bench: Bench) -> Iterator[Figure]:
    """A full table that evicts at every step, against two that have room.

    A table that merely has room keeps growing: it pays for fresh pages, and misses less as it forgets
    nothing. So a second one has erased from it, off the clock, what the full one evicted: it holds about
    the same rows, misses about as often, and reuses its memory.
    """
    site, workload = bench.shared_cluster(), bench.workload
    roomy = replace(workload, capacity=4 * workload.capacity)
    tables = {
        "full": site.table(workload),
        "growing": site.table(roomy),
        "room, same rows": site.table(roomy),
    }
    workers = {
        name: site.trainer(SHARED_MEMORY, workload, table=table, kind=f"{_VARIANTS}:EvictionRecorder")
        for name, table in tables.items()
    }
    contenders = {name: training(worker, workload.batch) for name, worker in workers.items()}
    train_twin = contenders["room, same rows"]

    def erase_and_train_twin(steps: range) -> list[float]:
        evicted = workers["full"].call("take_evicted")
        tables["room, same rows"].erase(evicted[~tables["full"].contains(evicted)])
        return train_twin(steps)

    contenders["room, same rows"] = erase_and_train_twin
    warmed = 0
    while tables["full"].stats().evictions < workload.capacity // 2:
        for turn in contenders.values():
            turn(range(warmed, warmed + 10))
        warmed += 10
    before = {name: table.stats() for name, table in tables.items()}
    contenders = {name: partial(_later, turn, warmed) for name, turn in contenders.items()}
    timings = bench.alternate(contenders, steps=_STEPS, warmup=_WARMUP)
    steps = _WARMUP + bench.rounds() * _STEPS
    for figure in timings.times():
        now, then = tables[figure.name].stats(), before[figure.name]
        misses, evictions = (now.misses - then.misses) // steps, (now.evictions - then.evictions) // steps
        yield replace(figure, note=f"per step: {misses:,} new rows, {evictions:,} evicted")
    yield timings.time_ratio("full", "growing", at_most(1.25))
    yield timings.time_ratio("full", "room, same rows", at_most(1.25))


def pooled(bench: Bench) -> Iterator[Figure]:
    """The reference step with each sample's 26 ids summed into one row."""
    yield from _beside_fbgemm(bench, bench.workload, "pooled", pooling="sum")


def widths(bench: Bench) -> Iterator[Figure]:
    """The reference step with rows of 8 and of 128 values."""
    for dim in (8, 128):
        yield from _beside_fbgemm(bench, replace(bench.workload, dim=dim), f"dim {dim}")


def small_call(bench: Bench) -> Iterator[Figure]:
    """A training lookup of 64 ids, against an empty gRPC call to the same shards."""
    site = bench.shared_cluster()
    workload = replace(bench.workload, samples=64, features=1)
    addresses = [shard.address for shard in site.client.status().shards]
    lookups = {
        f"64 ids, {transport}": site.trainer(transport, workload, kind=f"{_VARIANTS}:LookupOnly")
        for transport in TRANSPORTS
    }
    empty = {
        "empty, futures": bench.worker(f"{_VARIANTS}:EmptyCall", addresses, False),
        "empty, threads": bench.worker(f"{_VARIANTS}:EmptyCall", addresses, True),
    }
    contenders = {name: training(worker, workload.batch) for name, worker in (lookups | empty).items()}
    timings = bench.alternate(contenders, rounds=11, steps=100, warmup=100)
    yield from timings.times()
    faster = min(empty, key=lambda name: np.median(timings.medians(name)))
    for name in lookups:
        yield timings.time_ratio(name, faster, at_most(1.5))


def trainers(bench: Bench) -> Iterator[Figure]:
    """Four trainers on one table against one trainer: elapsed time per step that any of them takes."""
    site, workload = bench.shared_cluster(), bench.workload
    contenders: dict[str, Contender] = {}
    for transport in TRANSPORTS:
        for name, count in (("1 trainer", 1), ("4 trainers", 4)):
            table = site.full_table(workload)
            workers = [site.trainer(transport, workload, table=table) for _ in range(count)]
            contenders[f"{name}, {transport}"] = partial(_together, workers, workload)
    timings = bench.alternate(contenders, rounds=5, steps=12, warmup=8)
    yield from timings.times()
    for transport in TRANSPORTS:
        yield timings.speed_ratio(f"4 trainers, {transport}", f"1 trainer, {transport}")


def shards(bench: Bench) -> Iterator[Figure]:
    """The reference step on 1, 2, 4 and 8 shards of this machine."""
    sites = {n: bench.shared_cluster() if n == 2 else bench.new_cluster(shards=n) for n in (1, 2, 4, 8)}
    workload = bench.workload
    contenders = {
        f"{count}-shard, {transport}": training(site.trainer(transport, workload), workload.batch)
        for transport in TRANSPORTS
        for count, site in sites.items()
    }
    timings = bench.alternate(contenders, rounds=5, steps=4, warmup=4)
    yield from timings.times()
    for transport in TRANSPORTS:
        for count in (1, 4, 8):
            yield timings.speed_ratio(f"{count}-shard, {transport}", f"2-shard, {transport}")


def large_table(bench: Bench) -> Iterator[Figure]:
    """20 million resident rows against 2 million, with each batch spread over the whole table."""
    site = bench.new_cluster()
    contenders = {}
    for name, size in (("2 million", 2e6), ("20 million", 2e7)):
        rows = bench.scaled(size)
        workload = replace(bench.workload, capacity=round(rows * 1.05))
        worker = site.trainer(SHARED_MEMORY, workload, table=site.table(workload, rows))
        contenders[name] = training(worker, partial(workload.resident_batch, rows=rows))
    timings = bench.alternate(contenders, rounds=11)
    yield from timings.times()
    yield timings.time_ratio("20 million", "2 million", at_most(1.3))


def unit_costs(bench: Bench) -> Iterator[Figure]:
    """A fit of: step = fixed + cost per id x ids + cost per byte x bytes of rows and gradients.

    The ids are distinct and resident. Repeats, and new rows, cost extra.
    """
    site, rows = bench.shared_cluster(), bench.scaled(500_000)
    sizes, dims = [bench.scaled(size) for size in (64, 8192, 65_536)], (8, 32, 128)

    def batch(size: int, step: int) -> np.ndarray:
        return np.random.default_rng(step).choice(resident, (size, 1), replace=False)

    resident = numbered_ids(0, rows)
    contenders = {}
    for dim in dims:
        workload = Workload(samples=max(sizes), features=1, dim=dim, capacity=2 * rows)
        table = site.table(workload, rows)
        for transport in TRANSPORTS:
            worker = site.trainer(transport, workload, table=table)
            for size in sizes:
                contenders[f"{transport} {dim} {size}"] = training(worker, partial(batch, size))
    timings = bench.alternate(contenders, rounds=5, steps=7, warmup=3)

    terms = np.array([(1, size, 2 * 4 * dim * size) for dim in dims for size in sizes], float)
    for transport in TRANSPORTS:
        seconds = np.array([timings.medians(f"{transport} {dim} {size}") for dim in dims for size in sizes])
        # Dividing by the time weighs relative errors, so that the largest step does not decide alone.
        fits = np.array([np.linalg.lstsq(terms / one[:, None], np.ones(len(one)))[0] for one in seconds.T])
        yield median_of(f"{transport}: fixed", list(fits[:, 0] * 1e3), "ms")
        yield median_of(f"{transport}: per id", list(fits[:, 1] * 1e9), "ns")
        yield median_of(f"{transport}: per byte", list(fits[:, 2] * 1e9), "ns")
        errors = terms @ np.median(fits, axis=0) / np.median(seconds, axis=1) - 1
        yield Figure(f"{transport}: worst error of the fit", 100 * float(np.abs(errors).max()), "%")


def _beside_fbgemm(
    bench: Bench, workload: Workload, label: str, pooling: str | None = None
) -> Iterator[Figure]:
    """Times a variant of the step beside the reference step itself, and beside FBGEMM on that variant."""
    site = bench.shared_cluster()
    workers = {}
    for transport in TRANSPORTS:
        workers[f"{label}, {transport}"] = site.trainer(transport, workload, pooling)
        workers[f"reference, {transport}"] = site.trainer(transport, bench.workload)
    contenders = {name: training(worker, workload.batch) for name, worker in workers.items()}
    rounds, ours, theirs = bench.rounds(5), f"{label}, {SHARED_MEMORY}", f"{label}, FBGEMM"
    rows, distinct = map_to_rows([workload.batch(step) for step in range(_WARMUP + rounds * _STEPS)])
    try:
        peer = start_peer(bench, "fbgemm", replace(workload, capacity=distinct), pooling is not None)
        contenders[theirs] = training(peer, rows.__getitem__)
    except NotInstalled as error:
        yield not_run(f"speed of {ours} / {theirs}", str(error))
    timings = bench.alternate(contenders, rounds=rounds, steps=_STEPS, warmup=_WARMUP)
    yield from timings.times()
    for transport in TRANSPORTS:
        yield timings.time_ratio(f"{label}, {transport}", f"reference, {transport}")
    if theirs in contenders:
        yield timings.speed_ratio(ours, theirs)


def _later(turn: Contender, offset: int, steps: range) -> list[float]:
    return turn(range(steps.start + offset, steps.stop + offset))


def _together(workers: list[Worker], workload: Workload, steps: range) -> list[float]:
    """Deals the steps out to workers that run at once."""
    for index, worker in enumerate(workers):
        worker.call("load", [workload.batch(step) for step in steps[index :: len(workers)]])
    start = time.perf_counter()
    for worker in workers:
        worker.send("run")
    for worker in workers:
        worker.receive()
    return [(time.perf_counter() - start) / len(steps)] * len(steps)


CASES = [eviction, pooled, widths, small_call, trainers, shards, large_table, unit_costs]
