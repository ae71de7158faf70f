"""How the step's time changes with the shape of the table and the batch."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.harness.bench import BFLOAT16, GRPC, SHARED_MEMORY, SOCKET, TRANSPORTS, Bench
from benchmarks.harness.figures import Figure, at_most
from benchmarks.harness.rounds import Contender, training
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import Workload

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


def wire_dtype(bench: Bench) -> Iterator[Figure]:
    """Rows that travel as bfloat16, against float32."""
    site, workload = bench.shared_cluster(), bench.workload
    workers = {transport: site.trainer(transport, workload) for transport in (SOCKET, BFLOAT16)}
    timings = bench.alternate({name: training(worker, workload.batch) for name, worker in workers.items()})
    yield from timings.times()
    yield timings.speed_ratio(BFLOAT16, SOCKET)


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
    for transport in TRANSPORTS:
        yield timings.time_ratio(f"64 ids, {transport}", faster, None if transport == GRPC else at_most(0.8))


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


CASES = [eviction, wire_dtype, small_call, trainers, large_table]
