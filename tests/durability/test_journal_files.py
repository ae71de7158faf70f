"""Journal files that are written over older ones, and fsyncs that calls share."""

import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from stat import S_ISREG

import numpy as np
import pytest

import embedps
from embedps import optim
from embedps.init import Zeros
from embedps_server.log import spares
from embedps_server.machine.disk import Disk
from embedps_server.store.calls import Push, Put
from tests.support.direct_cluster import DIM, IDS_PER_SHARD, DirectCluster, small_spec
from tests.support.servers import Servers
from tests.support.stored_files import journal_records
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until
from tests.support.watched_disk import SmallDisk, WatchedDisk, read_tree, write_tree

ALL = range(IDS_PER_SHARD)


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(spares, "JOURNAL_FILE_BYTES", 2000)


class Counter:
    """Every push adds one to a row, and has the same size, so old records line up with new ones."""

    def __init__(self, cluster):
        self.cluster, self._sequence = cluster, itertools.count(1000)
        spec = small_spec("a", capacity=None, optimizer=optim.SGD(1.0), initializer=Zeros())
        cluster.change("create", "create_table", spec=spec)
        cluster.register(0)
        cluster.serve(1, Put, 0, "a", ALL, np.zeros((len(ALL), DIM)))

    def add(self, times):
        for _ in range(times):
            self.cluster.serve(next(self._sequence), Push, 0, "a", [0], -np.ones((1, DIM)))

    def snapshot(self):
        self.cluster.begin_snapshot()
        self.cluster.threads.settle()


def count_in(folder, disk=None):
    with DirectCluster(folder, disk=disk) as cluster:
        (table,) = cluster.shards[0].guarded.require().tables.values()
        return table.values[table.find(np.int64([0])).slots[0], 0]


def after_a_restart_of_the_machine():
    disk = WatchedDisk()
    disk.boot += 1
    return disk


def inodes(folder, pattern):
    return {path.stat().st_ino for path in folder.glob(f"shard-0/{pattern}")}


def test_files_are_used_again_and_no_old_record_passes_for_a_new_one(tmp_path):
    live = tmp_path / "live"
    with DirectCluster(live) as cluster:
        counter = Counter(cluster)
        counter.add(40)
        counter.snapshot()
        kept = inodes(live, "spare-*")
        assert len(kept) >= 3
        for count in range(41, 80):
            counter.add(1)
            for disk in (None, after_a_restart_of_the_machine()):
                assert count_in(write_tree(tmp_path / "cut", read_tree(live)), disk) == count
                shutil.rmtree(tmp_path / "cut")
        assert len(kept & inodes(live, "journal-*")) >= 3
        kinds = [kind for path in live.glob("shard-0/journal-*") for kind, _, _ in journal_records(path)]
        assert kinds.count(2) == 39
    assert not inodes(live, "spare-*")


def test_a_power_loss_without_fsync_leaves_some_first_calls_and_training_goes_on_from_there(tmp_path):
    live, random, found = tmp_path / "live", np.random.default_rng(0), set()
    with DirectCluster(live) as cluster:
        counter = Counter(cluster)
        counter.add(40)
        counter.snapshot()
        old = {path.stat().st_ino: path.read_bytes() for path in live.glob("shard-0/*")}
        counter.add(40)
        files = read_tree(live)
        journals = {
            str(path.relative_to(live)): old.get(path.stat().st_ino, b"")
            for path in live.glob("shard-0/journal-*")
        }
    for _ in range(60):
        cut, kept_share = dict(files), random.choice([0.7, 0.95, 0.99])
        for name, before in journals.items():
            # Each sector has reached the disk, or is as it was.
            versions = before.ljust(len(files[name]), b"\0"), files[name]
            sectors = range(0, len(files[name]), 512)
            cut[name] = b"".join(versions[int(random.random() < kept_share)][at : at + 512] for at in sectors)
        # The snapshot has synced this much.
        first = min(journals)
        cut[first] = files[first][:112] + cut[first][112:]
        folder, disk = write_tree(tmp_path / "cut", cut), after_a_restart_of_the_machine()
        found.add(count := count_in(folder, disk))
        with DirectCluster(folder, sessions=cluster.sessions, disk=disk) as again:
            again.serve(5000, Push, 0, "a", [0], -np.ones((1, DIM)))
        assert count_in(folder, disk) == count + 1
        shutil.rmtree(folder)
    assert (min(found), max(found), len(found) > 10) == (40, 80, True)


@pytest.mark.parametrize(
    ("durability", "disk"), [("journal", WatchedDisk), ("fsync", after_a_restart_of_the_machine)]
)
@pytest.mark.parametrize("damage", ["cut", "removed"])
def test_a_newest_file_that_lacks_acknowledged_records_is_data_loss(tmp_path, durability, disk, damage):
    with DirectCluster(tmp_path, durability) as cluster:
        Counter(cluster).add(20)
    newest = max(tmp_path.glob("shard-0/journal-*"))
    os.truncate(newest, 112) if damage == "cut" else newest.unlink()
    with pytest.raises(embedps.DataLoss, match=newest.name):
        count_in(tmp_path, disk())


def test_spares_give_way_on_a_full_disk(tmp_path):
    disk = SmallDisk(tmp_path)
    with DirectCluster(tmp_path, disk=disk) as cluster:
        counter = Counter(cluster)
        counter.add(40)
        counter.snapshot()
        disk.room = disk.used()
        assert inodes(tmp_path, "spare-*")
        cluster.register(0)
        assert not inodes(tmp_path, "spare-*")


@pytest.mark.parametrize("action", ["checkpoint", "restore"])
def test_spares_give_way_to_a(tmp_path, monkeypatch, action):
    monkeypatch.setattr(spares, "JOURNAL_FILE_BYTES", 100_000)
    disk = SmallDisk(tmp_path)
    with Servers(1, data_dir=tmp_path, disk=disk) as servers, embedps.connect(servers.address) as client:
        table, shard = sums_table(client), servers.shards[0]._shard
        add(table, 1)
        client.checkpoint("a")
        add(table, 1)
        add(table, 1)
        shard._machine.threads.run(shard.storage.snapshots.take())
        assert inodes(tmp_path, "spare-*")
        disk.room = disk.used() + 100_000
        client.checkpoint("b") if action == "checkpoint" else client.restore("a")
        assert sums(table) == [3 if action == "checkpoint" else 1]


class SlowDisk(Disk):
    """Once `held` is set, counts fsyncs and holds each until `released`."""

    held, syncs = False, 0

    def __init__(self):
        self.released = threading.Event()

    def sync(self, fd):
        if self.held:
            self.syncs += 1
            self.released.wait(60)


def test_calls_that_come_during_an_fsync_share_the_next_and_none_is_answered_before(monkeypatch):
    monkeypatch.setattr(spares, "JOURNAL_FILE_BYTES", 1 << 30)
    disk = SlowDisk()
    with (
        Servers(1, durability="fsync", disk=disk) as servers,
        embedps.connect(servers.address) as client,
        ThreadPoolExecutor(9) as threads,
    ):
        table, journal = sums_table(client), servers.shards[0]._shard.storage._journal
        lookup, before = table.lookup(IDS), journal._appended
        disk.held = True
        calls = [threads.submit(add, table, 1, lookup) for _ in range(8)]
        wait_until(lambda: journal._appended == before + 8)
        calls.append(threads.submit(sums, table))
        assert not any(call.done() for call in calls)
        disk.released.set()
        assert [call.result() for call in calls][-1] == [8]
        assert disk.syncs <= 2


def test_records_that_a_replica_has_cut_off_do_not_come_back_after_a_power_loss(tmp_path):
    class SyncedBytes(WatchedDisk):
        def sync(self, fd):
            synced[os.fstat(fd).st_ino] = os.pread(fd, 1 << 20, 0) if S_ISREG(os.fstat(fd).st_mode) else b""

    synced = {}
    with DirectCluster(tmp_path, shards=1, disk=SyncedBytes()) as cluster:
        counter, storage = Counter(cluster), cluster.shards[0].storage
        counter.add(2)
        end = storage.history.end
        counter.add(2)
        storage.flush()
        cluster.shards[0].drop_state("it is cut")
        storage.cut_to(end)
        last = storage.folder.files("journal")[-1]
        assert synced[last.stat().st_ino] == last.read_bytes()
