"""Chaos's other programme: the cluster goes through several sizes, and processes die in each phase."""

import contextlib
import itertools
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

import embedps
from tests.durability.chaos_faults import member_pids
from tests.replication.groups import ask
from tests.support.waiting import wait_until

SIZES = (3, 7, 4, 1)
_PHASES, _VICTIMS = ("starting", "copying", "switching"), ("an old shard", "a new shard", "the coordinator")
# So many that no phase is over before it is seen.
_BALLAST_ROWS = 1_000_000


def _pids(client, raylet, victim):
    coordinator, *old = wait_until(lambda: all(pids := member_pids(client)) and pids)
    if victim != "a new shard":
        return old if victim == "an old shard" else [coordinator]
    shards = []
    for worker in raylet.children():
        with contextlib.suppress(psutil.Error):
            shards += [worker.pid] * (" ".join(worker.cmdline()).startswith("ray::ShardActor"))
    return sorted(set(shards) - set(old))


def _await_phase(address, phase, scaling):
    """False if the scaling has ended first."""
    while not scaling.done():
        with contextlib.suppress(embedps.Unavailable):
            if ask(address, "GetCluster", follows_scaling=True).scaling.phase == phase:
                return True
        time.sleep(0.002)
    return False


def strike(address, client, random, has_failed):
    """Returns how many kills there were of each kind. Over three scalings, each victim has each phase."""
    counts, raylet = Counter(), psutil.Process(client.status().coordinator.pid).parent()
    ballast = client.create_table("ballast", 4, 2 * _BALLAST_ROWS)
    expected = ballast.lookup(range(_BALLAST_ROWS)).embeddings.copy()
    with ThreadPoolExecutor(1) as pool:
        for turn, shards in enumerate(itertools.takewhile(lambda _: not has_failed(), SIZES)):
            wait_until(lambda: len(_pids(client, raylet, "a new shard")) == 0, "the old shards to end")
            scaling = pool.submit(client.scale, shards)
            for position, phase in enumerate(_PHASES):
                victim = _VICTIMS[(turn + position) % len(_VICTIMS)]
                pids = wait_until(lambda: _pids(client, raylet, victim))  # noqa: B023
                if _await_phase(address, phase, scaling):
                    os.kill(int(random.choice(pids)), signal.SIGKILL)
                    counts[f"kills of {victim} while {phase}"] += 1
            assert scaling.result().dropped == 0
            assert len(client.status().shards) == shards
            counts["scalings"] += 1
    assert (ballast.get(range(_BALLAST_ROWS), insert=False) == expected).all()
    return counts
