"""What a row and a cluster's start cost."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import machine
from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure, at_most, median_of
from benchmarks.harness.worker import Worker


def row_overhead(bench: Bench) -> Iterator[Figure]:
    """Resident bytes per row beyond values and Adagrad's state, in a full table of 5 million rows."""
    site = bench.new_cluster()
    workload = replace(bench.workload, capacity=bench.scaled(5e6))
    pids = site.shard_pids()
    empty = sum(map(machine.resident_bytes, pids))
    table = site.table(workload)
    for lap, name in enumerate(["just filled", "after as many evictions as rows"]):
        site.fill(table, lap * workload.capacity, (lap + 1) * workload.capacity)
        machine.wait_until_idle()
        per_row = (sum(map(machine.resident_bytes, pids)) - empty) / len(table)
        yield Figure(name, per_row - 2 * 4 * workload.dim, "bytes", at_most(64))


def start_time(bench: Bench) -> Iterator[Figure]:
    """Starting a 2-shard cluster from a new process: with an empty Numba cache, then with that cache."""
    env = {"NUMBA_CACHE_DIR": str(bench.folder())}
    starts = []
    for _ in range(1 + bench.rounds(2)):
        with Worker("benchmarks.contenders.first_start:FirstStart", env=env) as worker:
            starts.append(worker.call("measure"))
    for name, times, limit in (("cold", starts[:1], 60), ("warm", starts[1:], 15)):
        yield median_of(f"{name}: ready", [ready for ready, _ in times], "s", at_most(limit))
        yield median_of(f"{name}: first step done", [stepped for _, stepped in times], "s")


CASES = [row_overhead, start_time]
