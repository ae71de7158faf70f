"""A disk that fills up while a cluster trains."""

import contextlib
import errno
import subprocess
import sys
from pathlib import Path

import pytest

import embedps
from embedps_server.durability import disk
from tests.support.servers import Servers
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until

_IN_SMALL_DISK = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"']


def train_through_a_full_disk(folder, fill, make_room):
    with Servers(data_dir=folder) as servers, embedps.connect(servers.address, timeout=1) as client:
        table = sums_table(client)
        add(table, 1)
        client.checkpoint("old")
        lookup = table.lookup(IDS)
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


def fail_writes(patch, beyond=0):
    write = disk.write

    def write_if_room(fd, pieces, offset):
        if offset + sum(map(len, pieces)) > beyond:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(fd, pieces, offset)

    patch.setattr(disk, "write", write_if_room)


def test_training_goes_on_once_the_disk_has_room(tmp_path, monkeypatch):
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
        train_through_a_full_disk(tmp_path, lambda: fail_writes(monkeypatch), monkeypatch.undo)


def test_a_checkpoint_that_does_not_fit_times_out_and_keeps_the_old_one(servers, impatient, monkeypatch):
    add(table := sums_table(impatient), 1)
    impatient.checkpoint("saved")
    add(table, 1)
    fail_writes(monkeypatch, beyond=50_000)
    with pytest.raises(embedps.Unavailable, match="No space left"):
        impatient.checkpoint("saved", overwrite=True)
    # The coordinator may still be trying. Changes run in turn, so this one waits for that to end.
    with embedps.connect(servers.address) as client, pytest.raises(embedps.NotFound):
        client.drop_table("none")
    monkeypatch.undo()
    impatient.restore("saved")
    assert sums(table) == [1]


if __name__ == "__main__":
    ballast = Path(sys.argv[1], "ballast")

    def fill_up():
        with contextlib.suppress(OSError):
            ballast.write_bytes(bytes(8 << 20))

    train_through_a_full_disk(ballast.parent / "data", fill_up, ballast.unlink)
