"""Four trainers add whole numbers to shared rows while shards and the coordinator are killed at random.

A fifth trains with Adam and eviction, and must end as it does undisturbed. With replicas, folders are
deleted and processes frozen too. Run it as `python -m tests.durability.chaos --faults 300 --replicas 2`.
"""

import argparse
import hashlib
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import embedps
from embedps_server import LocalCluster
from tests.durability import chaos_faults, chaos_scaling
from tests.support.servers import Servers
from tests.support.sums import DIM, IDS, sums_table

TRANSPORTS = ("auto", "socket", "grpc", "socket")


def _use_the_coordinator(client, table):
    """Raises if any of these is done twice, or not at all."""
    table.clone("chaos copy")
    client.checkpoint("chaos", tables=["chaos copy"])
    client.restore("chaos")
    client.delete_checkpoint("chaos")
    client.drop_table("chaos copy")


def _train(address, number, seed, started, stop):
    random, tally, counts = (
        np.random.default_rng([seed, number]),
        np.zeros((len(IDS), DIM), np.int64),
        Counter(),
    )
    with embedps.connect(address, transport=TRANSPORTS[number], timeout=120) as client:
        table = sums_table(client, "chaos")
        started.wait(120)
        while not stop.is_set():
            ids = random.permutation(IDS)[:1600]
            # Of both signs, so that the sums stay far below 2**24, where float32 is no longer exact.
            amounts = random.choice([-3, -2, -1, 1, 2, 3], (len(ids), DIM))
            result = table.push_gradient(table.lookup(ids), -amounts.astype(np.float32))
            assert (result.applied, result.stale) == (len(ids), 0)
            tally[ids] += amounts
            counts[f"pushes acknowledged, transport {TRANSPORTS[number]}"] += 1
            if number == 0 and random.random() < 0.1:
                _use_the_coordinator(client, table)
                counts["rounds of clone, checkpoint, restore, delete and drop"] += 1
    return tally, counts


def _train_with_adam(address, capacity, goes_on):
    """Gradients depend on what was read and arrive a step late, so any difference spreads."""
    with embedps.connect(address, timeout=120) as client:
        adam = embedps.optim.Adam(0.01)
        table = client.create_table("chaos adam", 16, capacity, optimizer=adam, admit_after=2)
        random, seen, steps = np.random.default_rng(1), hashlib.sha256(), 0
        previous = table.lookup([0])
        while goes_on(steps):
            lookup = table.lookup(random.integers(-3000, 3000, 1800))
            result = table.push_gradient(previous, previous.embeddings - 1)
            seen.update(lookup.embeddings.tobytes() + lookup.evicted.tobytes() + repr(result).encode())
            previous, steps = lookup, steps + 1
        seen.update(table.get_keys().tobytes() + table.get_values().tobytes())
        return steps, seen.hexdigest(), table.stats().evictions


def _train_with_adam_until(address, capacity, started, stop):
    started.wait(120)
    return _train_with_adam(address, capacity, lambda _steps: not stop.is_set())


def _strike(client, faults, random, has_failed):
    """Returns how many there were of each kind. Every process is killed once before any is twice."""
    counts, victims = Counter(), []
    status = client.status()
    everyone, has_replicas = len(chaos_faults.member_pids(client)), len(status.shards[0].replicas) > 1
    while counts.total() < faults and not has_failed():
        time.sleep(random.uniform(0.3, 1.0))
        if has_replicas and random.random() < 0.5:
            fault = random.choice(chaos_faults.OF_REPLICAS)
            fault(client, random)
            counts[fault.__name__.replace("_", " ")] += 1
            continue
        victims = victims or random.permutation(everyone).tolist()
        # Sometimes two die together.
        together = min(1 + (random.random() < 0.25), len(victims), faults - counts.total())
        members = [victims.pop() for _ in range(together)]
        chaos_faults.kill(client, members)
        counts.update("shard kills" if member else "coordinator kills" for member in members)
    return counts


def run(address, faults, seed=0, scales=False):
    """Returns what happened, as counts."""
    # Which rows are evicted depends on the number of shards.
    capacity = 20_000 if scales else 2500
    random, spawn = np.random.default_rng(seed), multiprocessing.get_context("spawn")
    counts = Counter({"shard kills": 0, "coordinator kills": 0, "trainer errors": 0})
    with (
        spawn.Manager() as manager,
        ProcessPoolExecutor(len(TRANSPORTS) + 1, spawn) as processes,
        embedps.connect(address, timeout=120) as client,
    ):
        started, stop = manager.Barrier(len(TRANSPORTS) + 2), manager.Event()
        trainers = [processes.submit(_train, address, n, seed, started, stop) for n in range(len(TRANSPORTS))]
        adam = processes.submit(_train_with_adam_until, address, capacity, started, stop)
        try:
            started.wait(120)
            strike = (
                partial(chaos_scaling.strike, address, client) if scales else partial(_strike, client, faults)
            )
            counts.update(strike(random, lambda: any(each.done() for each in [*trainers, adam])))
            counts["replicas verified"] = sum(each.replicas for each in client.verify())
        finally:
            stop.set()
        disturbed = adam.result()
        with Servers(shards=len(client.status().shards)) as calm:
            undisturbed = _train_with_adam(calm.address, capacity, lambda steps: steps < disturbed[0])
        counts["steps with Adam"], counts["evictions"] = disturbed[0], disturbed[2]
        counts["runs with Adam that differ"] = int(disturbed != undisturbed)
        expected = np.zeros((len(IDS), DIM), np.int64)
        for trainer in trainers:
            if error := trainer.exception():
                print(f"a trainer failed: {error!r}", file=sys.stderr)
                counts["trainer errors"] += 1
            else:
                tally, its_counts = trainer.result()
                expected += tally
                counts.update(its_counts)
        counts["rows checked"] = len(IDS)
        counts["wrong rows"] = int(
            (client.table("chaos").get(IDS, insert=False) != expected).any(axis=1).sum()
        )
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", action="store_true", help="Scale the cluster, and kill in each phase.")
    arguments = parser.parse_args()
    with LocalCluster(shards=2, replicas=arguments.replicas) as cluster:
        counts = run(cluster.address, arguments.faults, arguments.seed, arguments.scale)
    for name, count in counts.items():
        print(f"{count:>9,}  {name}")
    sys.exit(bool(counts["trainer errors"] or counts["wrong rows"] or counts["runs with Adam that differ"]))


if __name__ == "__main__":
    main()
