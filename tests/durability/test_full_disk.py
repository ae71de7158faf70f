"""A disk that fills up while a cluster trains."""

import contextlib
import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import embedps
from tests.support.servers import Servers
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until
from tests.support.watched_disk import SmallDisk

_IN_SMALL_DISK = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"']


def train_through_a_full_disk(folder, fill, make_room, disk=None):
    with (
        Servers(data_dir=folder, disk=disk) as servers,
        embedps.connect(servers.address, timeout=1) as client,
    ):
        table = sums_table(client)
        add(table, 1)
        client.checkpoint("old")
        lookup = table.lookup(IDS)
        # As the release left its folder. With the spare, the catalog would take a new table.
        (folder / "coordinator/catalog.spare").unlink()
        fill()
        with pytest.raises(embedps.Unavailable, match=r"journal-00000001: No space left") as push:
            add(table, 10, lookup)
        assert "No space left" in client.status().shards[0].problem
        with pytest.raises(embedps.Unavailable, match="No space left") as create:
            sums_table(client, "later")
        servers.restart_shard(0, snapshot=True)
        wait_until(lambda: client.status().shards[0].pid)
        assert (sums(table), len(table.export().ids), client.tables()) == ([1], len(IDS), [table])
        client.delete_checkpoint("old")

        make_room()
        assert push.value.retry().applied == len(IDS)
        add(create.value.retry(), 5)
        add(table, 100)
        assert client.status().healthy
    with Servers(data_dir=folder) as servers, embedps.connect(servers.address) as client:
        assert [sums(table) for table in client.tables()] == [[5], [111]]


def test_training_goes_on_once_the_disk_has_room(tmp_path):
    if subprocess.run([*_IN_SMALL_DISK, tmp_path, "true"], capture_output=True).returncode == 0:
        command = [
            *_IN_SMALL_DISK,
            tmp_path,
            sys.executable,
            "-m",
            "tests.durability.test_full_disk",
            tmp_path,
        ]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    else:
        disk = SmallDisk(tmp_path)
        fill, make_room = partial(setattr, disk, "room", 0), partial(setattr, disk, "room", 1 << 30)
        train_through_a_full_disk(tmp_path, fill, make_room, disk)


def fill_by_training(table):
    """Returns the number of rows that were acknowledged."""
    acknowledged = []
    with pytest.raises(embedps.Unavailable, match="No space left"):
        acknowledged.extend(table.put(np.arange(start, start + 500), 1) for start in itertools.count(0, 500))
    return 500 * len(acknowledged)


@pytest.mark.parametrize("way_out", ["drop", "clear", "shrink"])
def test_a_disk_that_training_filled_is_freed_without_hands(tmp_path, way_out):
    disk, room = SmallDisk(tmp_path), 12 << 20
    disk.room = room
    with (
        Servers(data_dir=tmp_path, disk=disk) as servers,
        embedps.connect(servers.address, timeout=1) as client,
    ):
        add(sums_table(client), 7)
        rows = fill_by_training(client.create_table("large", 64, 10**6, optimizer=embedps.optim.SGD(1)))
        assert rows * 256 > room / 4
        assert disk.bytes_written < 10 * room
        # Another program takes what is left.
        disk.room = disk.used()
    with Servers(data_dir=tmp_path, disk=disk) as servers, embedps.connect(servers.address) as client:
        large = client.table("large")
        assert (large.get(np.arange(rows), insert=False) == 1).all()
        ways = {
            "drop": partial(client.drop_table, "large"),
            "clear": large.clear,
            "shrink": partial(large.alter, capacity=100),
        }
        ways[way_out]()
        wait_until(lambda: disk.used() < room / 5, "the disk to be freed")
        add(client.table("sums"), 1)
        assert (sums(client.table("sums")), client.status().healthy) == ([8], True)


def test_a_disk_with_room_for_little_journal_makes_do_by_snapshots(tmp_path):
    disk = SmallDisk(tmp_path, room=3 << 20)
    with Servers(1, data_dir=tmp_path, disk=disk) as servers, embedps.connect(servers.address) as client:
        table = sums_table(client)
        for _ in range(60):
            add(table, 1)
        assert (sums(table), client.status().shards[0].snapshots > 1) == ([60], True)


def test_a_checkpoint_that_does_not_fit_fails_and_keeps_the_old_one(tmp_path):
    disk = SmallDisk(tmp_path)
    with (
        Servers(data_dir=tmp_path, disk=disk) as servers,
        embedps.connect(servers.address, timeout=2) as client,
    ):
        add(table := sums_table(client), 1)
        client.checkpoint("saved")
        add(table, 1)
        disk.room = disk.used() + 50_000
        with pytest.raises(embedps.Unavailable, match="No space left"):
            client.checkpoint("saved", overwrite=True)
        # Changes run in turn, so this one waits for that to end.
        with pytest.raises(embedps.NotFound):
            client.drop_table("none")
        disk.room = 1 << 30
        client.restore("saved")
        assert sums(table) == [1]


if __name__ == "__main__":
    ballast = Path(sys.argv[1], "ballast")

    def fill_up():
        with contextlib.suppress(OSError):
            ballast.write_bytes(bytes(8 << 20))

    train_through_a_full_disk(ballast.parent / "data", fill_up, ballast.unlink)
