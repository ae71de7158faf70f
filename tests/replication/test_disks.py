"""Replicas on disks that fill up or hang."""

import shutil
import threading

import numpy as np
import pytest

import embedps
from embedps_server.coordinator import failover
from embedps_server.machine.machine import Machine
from embedps_server.shard.replica import disk_watch, parcels, upkeep
from tests.replication.groups import ask, roles, settled, stop_and_await_its_drop
from tests.support.sums import add, sums, sums_table
from tests.support.waiting import wait_until
from tests.support.watched_disk import SmallDisk


@pytest.fixture(autouse=True)
def _in_a_hurry(monkeypatch):
    monkeypatch.setattr(failover, "_CALM_SECONDS", 0)
    monkeypatch.setattr(upkeep, "_TEND_SECONDS", 0.1)
    monkeypatch.setattr(parcels, "PIECE_BYTES", 64 << 10)


@pytest.fixture
def disks(servers, client):
    """Replica 0 is the primary."""
    disks = [SmallDisk(config.folder) for config in servers.shard_configs]
    sums_table(client)
    for seat, disk in enumerate(disks):
        settled(client)
        servers.stop_shard(seat)
        servers.start_shard(seat, Machine(disk=disk))
    settled(client)
    ask(servers.address, "PromoteReplica", shard=0, replica=0)
    add(client.table("sums"), 1)
    assert settled(client) == 0
    return disks


def problems(client):
    return [replica.problem for replica in client.status().shards[0].replicas]


def test_a_primary_whose_disk_is_full_hands_over(client, disks, caplog):
    table, disks[0].room = client.table("sums"), 0
    for _ in range(3):
        add(table, 1)
    assert (sums(table), roles(client)[1]) == ([4], "primary")
    assert "replica 0 cannot write" in caplog.text
    disks[0].room = float("inf")
    settled(client)
    client.verify()


def test_disks_that_fill_together_leave_the_shard_where_it_is(servers, client, disks, caplog):
    growing = client.create_table("growing", 256, 100_000)
    caplog.clear()
    for disk in disks:
        disk.room = disk.used() + (3 << 20)
    with embedps.connect(servers.address, timeout=3) as impatient, pytest.raises(embedps.Unavailable):
        impatient.table("growing").lookup(np.arange(10_000))
    assert caplog.text.count("fails over") <= 1
    assert all(problems(client))
    assert (sums(client.table("sums")), len(growing)) == ([1], 0)


def test_a_full_primary_fills_an_empty_replica_and_hands_over(servers, client, disks):
    stop_and_await_its_drop(servers, 1)
    shutil.rmtree(servers.shard_configs[1].folder)
    servers.stop_shard(0)
    servers.start_shard(0, Machine(disk=disks[0]))
    table = client.table("sums")
    assert sums(table) == [1]
    disks[0].room = 0
    wait_until(lambda: problems(client)[0], "the full disk to show")
    servers.start_shard(1)
    add(table, 2)
    assert (sums(table), roles(client)[1]) == ([3], "primary")


def test_a_snapshot_from_the_primary_takes_the_room_that_was_held_for_one(servers, client, disks):
    wide = client.create_table("wide", 256, 10_000)
    wide.lookup(np.arange(8000))
    wait_until(lambda: (servers.shard_configs[1].folder / "reserve").stat().st_size > 8000 * 1024)
    servers.stop_shard(1)
    wide.lookup([1])
    # So that the records which it lacks are gone.
    servers.restart_shard(0, snapshot=True)
    disks[1].room = disks[1].used() + (2 << 20)
    servers.start_shard(1, Machine(disk=disks[1]))
    wait_until(lambda: roles(client) == ["primary", "backup"])
    client.verify()


def test_a_primary_whose_disk_hangs_hands_over(client, disks, monkeypatch, caplog):
    monkeypatch.setattr(disk_watch, "_HUNG_SECONDS", 1.0)
    thawed, write = threading.Event(), disks[0].write
    disks[0].write = lambda *arguments: thawed.wait(60) and write(*arguments)
    try:
        add(table := client.table("sums"), 2)
        assert (sums(table), "has hung" in caplog.text, client.status().healthy) == ([3], True, False)
    finally:
        thawed.set()
    assert settled(client) == 1
    client.verify()
