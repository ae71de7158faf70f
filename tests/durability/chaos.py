"""Four trainers add whole numbers to shared rows while shards and the coordinator are killed at random.

Run it as `python -m tests.durability.chaos --kills 200`.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import embedps
from embedps_server import LocalCluster
from tests.support.sums import DIM, IDS, sums_table
from tests.support.waiting import wait_until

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


def member_pids(client):
    """The coordinator's, then each shard's. None for one that does not answer."""
    status = client.status()
    return [status.coordinator.pid, *(shard.pid for shard in status.shards)]


def kill(client, members):
    """SIGKILL these positions of `member_pids`, and wait until others have taken their place."""
    pids = wait_until(lambda: all(pids := member_pids(client)) and pids, timeout=90)
    victims = {pids[member] for member in members}
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not {None, *victims} & set(member_pids(client)), timeout=90)


def run(address, kills, seed=0):
    """Returns what happened, as counts."""
    random, spawn = np.random.default_rng(seed), multiprocessing.get_context("spawn")
    counts = Counter({"shard kills": 0, "coordinator kills": 0, "trainer errors": 0})
    with (
        spawn.Manager() as manager,
        ProcessPoolExecutor(len(TRANSPORTS), spawn) as processes,
        embedps.connect(address) as client,
    ):
        started, stop = manager.Barrier(len(TRANSPORTS) + 1), manager.Event()
        trainers = [processes.submit(_train, address, n, seed, started, stop) for n in range(len(TRANSPORTS))]
        try:
            started.wait(120)
            everyone, victims = len(member_pids(client)), []
            while len(victims) < kills:
                victims += random.permutation(everyone).tolist()
            del victims[kills:]
            while victims and not any(trainer.done() for trainer in trainers):
                time.sleep(random.uniform(0.3, 1.0))
                # Sometimes two die together.
                members = [
                    victims.pop() for _ in range(1 + (random.random() < 0.25 and len(set(victims[-2:])) == 2))
                ]
                kill(client, members)
                counts.update("shard kills" if member else "coordinator kills" for member in members)
        finally:
            stop.set()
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
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with LocalCluster(shards=2) as cluster:
        counts = run(cluster.address, arguments.kills, arguments.seed)
    for name, count in counts.items():
        print(f"{count:>9,}  {name}")
    sys.exit(bool(counts["trainer errors"] or counts["wrong rows"]))


if __name__ == "__main__":
    main()
