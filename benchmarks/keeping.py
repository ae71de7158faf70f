"""Policies, expiry and 16-bit rows: what they cost, and what they keep of a model."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import embedps
from benchmarks.harness import machine
from benchmarks.harness.bench import GRPC, SOCKET, Bench
from benchmarks.harness.figures import Figure, Target, at_most
from benchmarks.harness.rounds import training
from embedps_server.demo.training import plan_training, run_training
from embedps_server.readers.ratings import read_ratings

# With the most that a step may take, against the defaults.
_CHOICES: dict[str, tuple[dict[str, Any], float]] = {
    "lfu": ({"eviction": "lfu"}, 1.2),
    "ttl": ({"ttl": 3600}, 1.1),
    "bfloat16": ({"value_dtype": "bfloat16"}, 1.1),
    "float16": ({"value_dtype": "float16"}, 1.1),
}
_FILM_SHARES = (0.125, 0.25, 0.5, 1.0)


def step(bench: Bench) -> Iterator[Figure]:
    """The reference step over sockets with each choice, against LRU on float32."""
    site, workload = bench.shared_cluster(), bench.workload
    contenders = {
        name: training(
            site.trainer(SOCKET, workload, table=site.full_table(workload, **options)), workload.batch
        )
        for name, (options, _) in ({"lru": ({}, 1.0)} | _CHOICES).items()
    }
    # Until the tables hold the workload's own ids.
    timings = bench.alternate(contenders, rounds=31, warmup=bench.scaled(120))
    yield from timings.times()
    for name, (_, limit) in _CHOICES.items():
        yield timings.time_ratio(name, "lru", at_most(limit))


def narrow_row(bench: Bench) -> Iterator[Figure]:
    """Resident bytes of a row of 64 in bfloat16 with RowwiseAdagrad, among 5 million in steady eviction."""
    site, rows = bench.new_cluster(), bench.scaled(5e6)
    empty = sum(map(machine.resident_bytes, site.shard_pids()))
    optimizer = embedps.optim.RowwiseAdagrad()
    table = site.table(
        replace(bench.workload, dim=64, capacity=rows), 3 * rows, optimizer=optimizer, value_dtype="bfloat16"
    )
    machine.wait_until_idle()
    used = sum(map(machine.resident_bytes, site.shard_pids())) - empty
    yield Figure("a row", used / len(table), "bytes", at_most(205))


def mass_expiry(bench: Bench) -> Iterator[Figure]:
    """The longest call of 64 ids while 10 million rows of another table on its shard expire at once."""
    site, rows = bench.new_cluster(shards=1), bench.scaled(1e7)
    doomed = site.table(replace(bench.workload, dim=8, capacity=rows), rows, ttl=3600)
    other = site.table(replace(bench.workload, capacity=1000), 1000)
    kind = "benchmarks.contenders.steady_caller:SteadyCaller"
    caller = bench.worker(kind, site.connection(GRPC), other.name, 1000, 64, 0.001)
    caller.call("start")
    time.sleep(1)
    began = time.monotonic()
    doomed.alter(ttl=0.001)
    while len(doomed):
        time.sleep(0.05)
    note = f"all were gone after {time.monotonic() - began:.1f} s"
    longest = max(stop - start for start, stop in caller.call("stop") if stop > began)
    yield Figure("longest call", 1e3 * longest, "ms", Target("<", 100), note=note)


def quality(bench: Bench) -> Iterator[Figure]:
    """The demo's held-out RMSE on ml-latest-small, by the memory of its table of films."""
    if not (folder := os.environ.get("EMBEDPS_TEST_DATA")):
        yield Figure("RMSE", None, note="EMBEDPS_TEST_DATA does not name a folder with ml-latest-small")
        return
    ratings, _ = read_ratings(Path(folder) / "ml-latest-small" / "ratings.csv")
    client, films = bench.new_cluster().client, len(np.unique(ratings.items))
    for eviction in ("lru", "lfu"):
        for dtype in ("float32", "bfloat16"):
            for share in _FILM_SHARES:
                plan = plan_training(ratings, 2, int(share * films), bench.scaled(15), 0)
                rmse = run_training(client, plan, eviction=eviction, value_dtype=dtype).rmse
                size = plan.capacity * client.table("items").spec.row_bytes
                name = f"{eviction}, {dtype}: room for {share:.1%}"
                yield Figure(name, rmse, "RMSE", note=f"{size / 1e6:.2f} MB")
                for each in ("users", "items"):
                    client.drop_table(each)


CASES = [step, narrow_row, mass_expiry, quality]
