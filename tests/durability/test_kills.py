"""Signals to the processes of a real Ray cluster."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps_server import LocalCluster
from tests.durability import chaos, chaos_faults
from tests.support.clients import TRANSPORTS
from tests.support.freezing import freeze
from tests.support.stored_files import contents
from tests.support.sums import IDS, add, sums, sums_table


@pytest.fixture(scope="module")
def doomed():
    with LocalCluster(shards=2) as cluster:
        yield cluster


@pytest.fixture
def survivor(doomed):
    with embedps.connect(doomed.address) as client:
        yield client
        for table in client.tables():
            client.drop_table(table.name)


def test_every_row_ends_at_the_acknowledged_sum(doomed, survivor):
    counts = chaos.run(doomed.address, faults=3)
    assert (counts["shard kills"], counts["coordinator kills"]) == (2, 1)
    assert (counts["trainer errors"], counts["wrong rows"], counts["runs with Adam that differ"]) == (0, 0, 0)
    assert all(counts[f"pushes acknowledged, transport {name}"] for name in TRANSPORTS)


def train_with_adam(client, at_step=lambda step: None):
    """Gradients depend on what was read and arrive a step late, so any difference spreads."""
    table = client.create_table("adam", 16, 2500, optimizer=embedps.optim.Adam(0.01), admit_after=2)
    random, reported = np.random.default_rng(1), []
    previous = table.lookup([0])
    for step in range(600):
        at_step(step)
        lookup = table.lookup(random.integers(-3000, 3000, 1800))
        result = table.push_gradient(previous, previous.embeddings - 1)
        reported.append((lookup.evicted.tolist(), result.applied, result.stale))
        previous = lookup
    stats = table.stats()
    return reported, (stats.hits, stats.misses, stats.evictions, stats.stale_gradients)


@pytest.mark.slow
def test_training_with_kills_ends_bit_for_bit_where_an_undisturbed_run_does(
    doomed, survivor, servers, client
):
    expected = train_with_adam(client)
    assert all(expected[1])

    def snapshots():
        return [int(min(doomed.data_dir.glob(f"shard-{i}/snapshot-*")).stem[-8:]) for i in range(2)]

    victims, kills = {100: [1], 300: [2], 550: [1, 2]}, []

    def start_a_kill(step):
        # It lands somewhere in the steps that follow.
        if step in victims:
            for earlier in kills:
                earlier.result()
            kills.append(killer.submit(chaos_faults.kill, survivor, victims[step]))

    sums_table(survivor, "first")
    survivor.drop_table("first")
    before = snapshots()
    with ThreadPoolExecutor(1) as killer:
        assert train_with_adam(survivor, start_a_kill) == expected
        kills[-1].result()
    assert all(now > then for now, then in zip(snapshots(), before, strict=True))
    assert contents(survivor, doomed.data_dir / "checkpoints") == contents(client, servers.checkpoint_dir)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_frozen_shard_is_named_by_the_timeout_and_the_call_counts_once(doomed, survivor, transport):
    add(sums_table(survivor), 1)
    with embedps.connect(doomed.address, timeout=2, transport=transport) as client:
        table = client.table("sums")
        lookup, pid = table.lookup(IDS), client.status().shards[1].pid
        freeze(pid)
        try:
            began = time.monotonic()
            with pytest.raises(embedps.Unavailable, match="shard 1 at") as failure:
                add(table, 10, lookup)
            assert time.monotonic() - began < 20
            assert sums(table, IDS[:1024]) == [11]
        finally:
            os.kill(pid, signal.SIGCONT)
        # The thawed shard finds the first attempt in its socket, and then gets this one.
        assert (failure.value.shards, failure.value.retry().applied) == ((1,), len(IDS))
        assert sums(table) == [11]


def test_a_change_names_a_frozen_shard_and_can_be_finished_later(doomed, survivor):
    pid = survivor.status().shards[1].pid
    with embedps.connect(doomed.address, timeout=3) as client:
        freeze(pid)
        try:
            with pytest.raises(embedps.Unavailable, match="shard 1 at") as failure:
                sums_table(client)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert 1 in failure.value.shards
        add(table := failure.value.retry(), 1)
        assert (client.tables(), sums(table)) == ([table], [1])
