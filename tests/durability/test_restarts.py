"""What a shard or a whole cluster comes back with."""

import dataclasses
import re
import shutil

import numpy as np
import pytest

import embedps
from embedps_server.coordinator import operations
from embedps_server.coordinator.server import CoordinatorServer
from embedps_server.machine.disk import Disk
from embedps_server.machine.machine import Machine
from embedps_server.shard import snapshots
from embedps_server.shard.server import ShardServer
from tests.support.servers import Servers
from tests.support.stored_files import contents, flip_byte, journal_records, set_version
from tests.support.sums import DIM, IDS, add, sums, sums_table
from tests.support.watched_disk import WatchedDisk, read_tree


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("durability", ["journal", "fsync"])
def test_a_cluster_on_an_existing_folder_has_every_table_as_it_was(tmp_path, durability):
    random = np.random.default_rng(0)
    with Servers(data_dir=tmp_path, durability=durability) as servers:
        with embedps.connect(servers.address) as client:
            table = client.create_table("t", (2, 3), 60, optimizer=embedps.optim.Adam(0.1), admit_after=2)
            for _ in range(20):
                table.push_gradient(
                    table.lookup(random.integers(100, size=20)), random.normal(size=(20, 2, 3))
                )
            table.clone("copy").alter(capacity=20, optimizer=embedps.optim.Adagrad(0.1))
            expected = (
                contents(client, servers.checkpoint_dir),
                [(t.spec, t.stats().hits) for t in client.tables()],
            )
        servers.stop_shard(0, snapshot=False)
    assert [list(journal_records(path)) for path in tmp_path.glob("shard-1/journal-*")] == [[]]
    with Servers(data_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        found = contents(client, servers.checkpoint_dir), [(t.spec, t.stats().hits) for t in client.tables()]
    assert found == expected


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_restart_keeps_fences_and_cursors_as_they_were(servers, client, snapshot):
    table = sums_table(client)
    lookup = table.lookup(IDS)
    cursor = table.export().cursor
    table.put([1, 2], 5)
    table.erase([3])
    servers.restart_shard(0, snapshot)
    delta = table.export(since=cursor)
    assert (delta.get_keys().tolist(), delta.erased.tolist()) == ([1, 2], [3])
    result = add(table, 1, lookup)
    assert (result.applied, result.stale) == (len(IDS) - 3, 3)
    assert len(table.export(since=delta.cursor).ids) == len(IDS) - 3


def test_another_shard_count_or_durability_is_refused_with_the_way_to_do_it(tmp_path):
    with Servers(data_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        add(sums_table(client), 1)
    before = read_tree(tmp_path)
    for settings in ({"shards": 1}, {"shards": 3}, {"durability": "none"}):
        way = "run psctl scale" if "shards" in settings else "take a checkpoint.*restore"
        with pytest.raises(embedps.InvalidArgument, match=way):
            Servers(data_dir=tmp_path, **settings)
    assert read_tree(tmp_path) == before


def test_a_folder_in_use_is_refused(servers, client):
    add(table := sums_table(client), 1)
    for server, config in (
        (ShardServer, servers.shard_configs[0]),
        (CoordinatorServer, servers.coordinator_config),
    ):
        with pytest.raises(embedps.InvalidArgument, match=re.escape(f"{config.folder} is in use")):
            server(
                dataclasses.replace(config, listener=dataclasses.replace(config.listener, port=0)),
                machine=Machine(disk=WatchedDisk()),
            )
    assert sums(table) == [1]


@pytest.mark.parametrize("name", ["shard-0/snapshot-*", "shard-0/journal-*", "coordinator/catalog"])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, name):
    with Servers(data_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        sums_table(client)
    (path,) = tmp_path.glob(name)
    set_version(path, 3)
    before = read_tree(tmp_path)
    with pytest.raises(embedps.InvalidArgument, match=re.escape(f"{path} has format version 3")):
        Servers(data_dir=tmp_path)
    assert read_tree(tmp_path) == before


def test_a_deleted_shard_folder_is_data_loss_until_tables_are_restored_or_dropped(servers, client):
    table, unsaved = sums_table(client), sums_table(client, "unsaved")
    add(table, 1)
    client.checkpoint("saved", tables=[table])
    add(table, 1)
    servers.stop_shard(1)
    shutil.rmtree(folder := servers.data_dir / "shard-1")
    servers.start_shard(1)
    for call in (lambda: table.lookup(IDS), table.export, table.stats, lambda: client.checkpoint("no")):
        with pytest.raises(embedps.DataLoss, match=re.escape(str(folder))):
            call()
    with pytest.raises(embedps.DataLoss, match=re.escape(str(folder))):
        sums_table(client, "new")
    assert [shard.healthy for shard in client.status().shards] == [True, False]

    client.restore("saved")
    add(table, 10)
    servers.restart_shard(1)
    assert sums(table) == [11]
    with pytest.raises(embedps.DataLoss, match=r"'unsaved'.*restore it or drop it"):
        unsaved.lookup(IDS)
    client.drop_table("unsaved")
    assert client.status().healthy


def test_a_folder_that_is_put_back_is_used_again(servers, client):
    add(table := sums_table(client), 1)
    servers.stop_shard(1)
    folder, away = servers.data_dir / "shard-1", servers.data_dir / "away"
    folder.rename(away)
    servers.start_shard(1)
    with pytest.raises(embedps.DataLoss):
        add(table, 1)
    servers.stop_shard(1)
    away.replace(folder)
    servers.start_shard(1)
    assert sums(table) == [1]


def test_a_folder_deleted_under_a_running_shard_stops_changes_but_its_rows_can_be_saved(servers, client):
    add(table := sums_table(client), 1)
    shutil.rmtree(servers.data_dir / "shard-1")
    for call in (lambda: table.lookup(IDS), lambda: client.drop_table("sums")):
        with pytest.raises(embedps.DataLoss, match="journal-00000001 is missing"):
            call()
    assert not client.status().healthy
    client.checkpoint("rescue")
    servers.restart_shard(1, snapshot=True)
    client.restore("rescue")
    assert sums(table) == [1]


def test_a_repair_sets_damaged_files_aside(servers, client):
    add(table := sums_table(client), 1)
    client.checkpoint("saved")
    client.restore("saved")
    servers.stop_shard(0, snapshot=False)
    flip_byte(servers.data_dir / "shard-0/journal-00000001", 5000)
    damaged = read_tree(servers.data_dir / "shard-0")
    del damaged["reserve"]
    servers.start_shard(0)
    with pytest.raises(embedps.DataLoss, match="journal-00000001 is damaged"):
        sums(table)
    client.restore("saved")
    (aside,) = servers.data_dir.glob("shard-0/damaged-*")
    assert (sums(table), read_tree(aside)) == ([1], damaged)


def test_a_shard_that_comes_back_without_the_last_change_is_sent_it_again(servers, client, monkeypatch):
    monkeypatch.setattr(operations, "RECHECK_SECONDS", 0.1)
    servers.stop_coordinator()
    servers.start_coordinator()
    add(table := sums_table(client), 1)
    path = servers.data_dir / "shard-0/journal-00000001"
    on_disk = path.read_bytes()
    copy = table.clone("copy")
    servers.stop_shard(0, snapshot=False)
    path.write_bytes(on_disk)
    servers.start_shard(0)
    assert sums(copy) == [1]


def test_without_durability_a_restart_is_data_loss_until_a_restore_or_a_drop():
    with Servers(durability="none") as servers, embedps.connect(servers.address) as client:
        table, unsaved = sums_table(client), sums_table(client, "unsaved")
        add(table, 1)
        client.checkpoint("saved", tables=[table])
        add(table, 1)
        servers.restart_shard(0, snapshot=True)
        with pytest.raises(embedps.DataLoss, match='durability "none"'):
            sums(table)
        add(new := sums_table(client, "new"), 5)
        client.restore("saved")
        add(table, 10)
        assert (sums(table), sums(new)) == ([11], [5])
        with pytest.raises(embedps.DataLoss, match="'unsaved'"):
            sums(unsaved)
        client.drop_table("unsaved")
        assert sums(sums_table(client, "unsaved")) == [0]
        assert not list(servers.data_dir.glob("shard-*/*"))


def test_disk_use_stays_within_a_multiple_of_the_state(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_JOURNAL_BYTES", 1 << 20)
    folder, most = tmp_path / "shard-0", 0

    class MeasuringDisk(Disk):
        def rename(self, source, target):
            # The fullest moment: the new snapshot is written and nothing old is removed yet.
            nonlocal most
            most = max(most, folder_bytes(folder))
            super().rename(source, target)

    with (
        Servers(shards=1, data_dir=tmp_path, disk=MeasuringDisk()) as servers,
        embedps.connect(servers.address) as client,
    ):
        table, random = client.create_table("t", DIM, 20_000), np.random.default_rng(0)
        shard = servers.shards[0]._shard

        def settle():
            with shard.guarded.locked():
                pass
            shard._machine.threads.wait(lambda: shard.storage.snapshots.idle, 30)

        for _ in range(200):
            table.push_gradient(table.lookup(random.integers(1 << 40, size=4000)), np.ones((4000, DIM)))
            settle()
        assert client.status().shards[0].snapshots >= 3
        assert most <= 4 * table.stats().bytes

        client.drop_table("t")
        settle()
        assert folder_bytes(folder) - (folder / "reserve").stat().st_size < 10_000
        assert folder_bytes(folder) < 300_000
