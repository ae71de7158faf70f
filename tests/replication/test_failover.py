"""Real servers, whose replicas stop, return and lose their folders."""

import logging
import shutil
import threading
import urllib.request

import grpc
import numpy as np
import pytest

import embedps
from embedps._wire.channel import open_channel
from embedps.v1 import shard_pb2, shard_pb2_grpc
from embedps_server.machine.disk import Disk
from embedps_server.machine.machine import Machine
from embedps_server.store.catalog_change import CatalogChange
from tests.replication.groups import ask, roles, settled, stop_and_await_its_drop
from tests.support.clients import TRANSPORTS
from tests.support.servers import Servers
from tests.support.stored_files import flip_byte
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tickets_fences_and_cursors_carry_over(servers, client, transport, caplog):
    with embedps.connect(servers.address, transport=transport) as trainer:
        table = sums_table(trainer)
        add(table, 1)
        lookup, cursor = table.lookup(IDS), table.export().cursor
        table.put([5], np.full((1, 16), 100, np.float32))
        servers.stop_shard(0, snapshot=False)
        assert (add(table, 10, lookup).stale, sums(table)) == (1, [11, 100])
        assert len(table.export(since=cursor)) == len(IDS)
    shard = client.status().shards[0]
    assert [(each.role, bool(each.pid)) for each in shard.replicas] == [("down", False), ("primary", True)]
    assert (shard.address, shard.healthy) == (servers.shard_addresses[1], False)
    assert "shard 0 fails over to replica 1, in term 2: replica 0 does not answer" in caplog.text


def test_a_backup_refuses_calls_for_rows(servers, client):
    sums_table(client)
    with open_channel(servers.shard_addresses[1]) as channel:
        stub = shard_pb2_grpc.ShardStub(channel)
        for method, request in [
            (stub.Lookup, shard_pb2.LookupRequest()),
            (stub.Register, shard_pb2.RegisterRequest()),
            (stub.Hottest, shard_pb2.HottestRequest()),
            (stub.GetStatus, shard_pb2.GetStatusRequest(tables=[1])),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                method(request, 10)
            assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


def damage(folder):
    snapshot = max(folder.glob("snapshot-*"))
    snapshot.write_bytes(snapshot.read_bytes()[:-1])


@pytest.mark.parametrize("harm", [None, damage, shutil.rmtree])
def test_a_replica_that_returns_gets_what_it_missed(servers, client, harm, caplog):
    caplog.set_level(logging.INFO, "embedps")
    table, folder = sums_table(client), servers.shard_configs[1].folder
    add(table, 1)
    stop_and_await_its_drop(servers, 1)
    add(table, 2)
    table.clone("copy")
    assert client.status().shards[0].replicas[1].lag >= 3
    if harm:
        harm(folder)
    caplog.clear()
    servers.start_shard(1)
    settled(client)
    assert ("gets a snapshot" in caplog.text, any(folder.glob("damaged-*"))) == (bool(harm), harm is damage)
    assert [each.replicas for each in client.verify()] == [2]
    servers.stop_shard(0)
    assert (sums(table), sums(client.table("copy"))) == ([3], [3])


@pytest.mark.parametrize("seat", [0, 1])
def test_a_folder_that_is_deleted_under_a_replica_is_written_again(servers, client, seat):
    table, folder = sums_table(client), servers.shard_configs[seat].folder
    add(table, 1)
    shutil.rmtree(folder)
    add(table, 2)
    wait_until(lambda: (folder / "life").exists() and any(folder.glob("snapshot-????????")), "the folder")
    add(table, 4)
    stop_and_await_its_drop(servers, 1 - seat)
    servers.restart_shard(seat)
    assert sums(table) == [7]


def test_restores_and_records_larger_than_a_shipment_reach_the_backup(servers, client):
    table = client.create_table("wide", 1024, 6000, initializer="zeros")
    values = np.random.default_rng(0).random((5000, 1024), np.float32)
    table.put(np.arange(5000), values)
    client.checkpoint("saved")
    table.clear()
    client.restore("saved")
    client.delete_checkpoint("saved")
    settled(client)
    client.verify()
    servers.stop_shard(0, snapshot=False)
    np.testing.assert_array_equal(table.get(np.arange(5000), insert=False), values)


def test_rows_expire_on_the_backup_as_on_the_primary_and_go_on_after_a_failover(servers, client):
    table = client.create_table("brief", 2, 100, ttl=0.2)
    table.lookup([1, 2])
    wait_until(lambda: not len(table), "expiry")
    client.verify()
    servers.stop_shard(0)
    table.lookup([3])
    wait_until(lambda: table.stats().expired == 3, "expiry on the new primary")


def test_with_too_few_in_step_changes_wait_and_reads_go_on():
    with Servers(shards=1, replicas=2, min_replicas=2) as servers, embedps.connect(servers.address) as client:
        add(sums_table(client), 1)
        with embedps.connect(servers.address, timeout=0.5) as impatient:
            lookup = (table := impatient.table("sums")).lookup(IDS)
            stop_and_await_its_drop(servers, 1)
            assert "changes wait until 2 replicas" in client.status().shards[0].problem
            assert sums(client.table("sums")) == [1]
            assert client.checkpoint("degraded").rows == len(IDS)
            with pytest.raises(embedps.Unavailable, match="changes wait until 2 replicas") as refused:
                add(table, 10, lookup)
            servers.start_shard(1)
            settled(client)
            refused.value.retry()
            assert sums(table) == [11]


def test_a_replica_that_is_out_of_step_waits_for_an_operator(servers, client):
    table = sums_table(client)
    add(table, 1)
    stop_and_await_its_drop(servers, 1)
    add(table, 10)
    table.alter(admit_after=2)
    sums_table(client, "later")
    servers.stop_shard(0)
    servers.start_shard(1)
    wait_until(
        lambda: "psctl shard promote 0" in client.status().shards[0].problem and roles(client)[1] != "down"
    )
    assert roles(client) == ["down", "catching up"]
    with pytest.raises(embedps.InvalidArgument, match="may lack acknowledged changes"):
        ask(servers.address, "PromoteReplica", shard=0)
    assert ask(servers.address, "PromoteReplica", shard=0, accept_loss=True).replica == 1
    assert (sums(table), table.spec.admit_after) == ([1], 2)
    with pytest.raises(embedps.DataLoss, match="did not have it was promoted"):
        sums(client.table("later"))
    client.drop_table("later")
    servers.start_shard(0)
    assert (settled(client), len(client.verify())) == (1, 1)


@pytest.mark.parametrize(
    ("durability", "cleanly", "is_in_step"),
    [("journal", False, False), ("journal", True, True), ("fsync", False, True)],
)
def test_after_a_reboot_a_replica_is_in_step_only_if_its_disk_had_everything(
    tmp_path, durability, cleanly, is_in_step
):
    settings = {"shards": 1, "replicas": 2, "durability": durability}
    with (
        Servers(data_dir=tmp_path / "first", **settings) as servers,
        embedps.connect(servers.address) as client,
    ):
        add(sums_table(client), 1)
        settled(client)
        shutil.copytree(servers.data_dir, tmp_path / "running")
    (rebooted := Disk()).boot = 1
    folder = tmp_path / ("first" if cleanly else "running")
    with (
        Servers(data_dir=folder, disk=rebooted, **settings) as servers,
        embedps.connect(servers.address) as client,
    ):
        if not is_in_step:
            wait_until(lambda: roles(client) == ["catching up"] * 2)
            assert "psctl shard promote" in client.status().shards[0].problem
            ask(servers.address, "PromoteReplica", shard=0, accept_loss=True)
        settled(client)
        assert sums(client.table("sums")) == [1]


def test_damage_after_a_clean_stop_and_a_reboot_is_not_taken_for_a_power_loss(servers, client):
    add(table := sums_table(client), 1)
    servers.stop_coordinator()
    for seat in range(2):
        servers.stop_shard(seat, snapshot=False)
    folder = servers.shard_configs[0].folder
    journal = max(folder.glob("journal-*"))
    flip_byte(journal, journal.stat().st_size - 1)
    (rebooted := Disk()).boot = 1
    servers.start_shard(0, Machine(disk=rebooted))
    servers.start_coordinator()
    wait_until(lambda: "psctl shard promote" in client.status().shards[0].problem, "it to wait", 20)
    servers.start_shard(1, Machine(disk=rebooted))
    assert (settled(client), sums(table)) == (1, [1])


def test_a_primary_that_stops_cleanly_needs_no_snapshot_when_it_returns(servers, client, caplog):
    caplog.set_level(logging.INFO, "embedps")
    client.create_table("aging", 2, 100, ttl=3600).lookup([1])
    for _ in range(4):
        servers.restart_shard(settled(client), snapshot=True)
    settled(client)
    assert "gets a snapshot" not in caplog.text


def test_records_reach_a_backup_while_it_fills_a_clone(servers, client, monkeypatch):
    add(table := sums_table(client), 1)
    may_finish, finish = threading.Event(), CatalogChange.finish_clones

    def finish_late_on_the_backup(self):
        assert threading.current_thread().name != "embedps-clone" or may_finish.wait(60)
        finish(self)

    monkeypatch.setattr(CatalogChange, "finish_clones", finish_late_on_the_backup)
    copy = table.clone("copy")
    add(table, 2)
    assert (servers.shards[1]._shard.guarded.cloning, roles(client)) == (True, ["primary", "backup"])
    servers.stop_shard(0, snapshot=False)
    add(table, 4)
    may_finish.set()
    assert (sums(table), sums(copy)) == ([7], [1])


def test_a_cluster_of_single_replicas_gains_more_at_a_restart_and_not_fewer(tmp_path):
    with Servers(data_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        add(sums_table(client), 1)
    with Servers(data_dir=tmp_path, replicas=2) as servers, embedps.connect(servers.address) as client:
        settled(client)
        servers.stop_shard(0)
        servers.stop_shard(1)
        assert sums(client.table("sums")) == [1]
    with pytest.raises(embedps.InvalidArgument, match="with 2 replicas of each shard, not 1"):
        Servers(data_dir=tmp_path)


def test_the_metrics_show_roles_and_count_tables_once(servers, client):
    def page(config):
        return (
            urllib.request.urlopen(f"http://127.0.0.1:{config.listener.metrics_port}/metrics").read().decode()
        )

    add(table := sums_table(client), 1)
    assert ["embedps_table_rows{" in page(config) for config in servers.shard_configs] == [True, False]
    assert 'embedps_replicas_in_step{shard="0"} 2.0' in page(servers.coordinator_config)
    stop_and_await_its_drop(servers, 0)
    add(table, 1)
    lines = page(servers.coordinator_config).splitlines()
    assert {
        'embedps_replicas_in_step{shard="0"} 1.0',
        'embedps_replica_role{replica="1",role="primary",shard="0"} 1.0',
        'embedps_failovers_total{shard="0"} 1.0',
    } <= set(lines)
    assert 'embedps_replica_lag_records{replica="0",shard="0"} 0.0' not in lines
