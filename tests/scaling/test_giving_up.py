"""A scaling that cannot or may not go on leaves the cluster as it was."""

import shutil
from dataclasses import replace

import pytest

import embedps
from embedps.v1.coordinator_pb2 import Cluster
from embedps.v1.scaling_pb2 import RetireRequest
from embedps_server.shard.succession.last_round import LastRound
from tests.replication.groups import ask
from tests.support.scaling import Scaling, scale
from tests.support.servers import Servers
from tests.support.sums import add, sums, sums_table
from tests.support.waiting import wait_until


def described(servers) -> Cluster:
    return ask(servers.address, "GetCluster", follows_scaling=True)


@pytest.fixture
def servers():
    with Servers(shards=2) as running, embedps.connect(running.address, timeout=20) as client:
        add(table := sums_table(client), 1)
        yield running
        cluster = described(running)
        assert (cluster.epoch, len(cluster.shards), cluster.replicas) == (1, 2, 1)
        assert not cluster.HasField("scaling")
        add(table, 1)
        assert sums(table) == [2]
        wait_until(lambda: len(list(running.data_dir.glob("shard-*"))) == 2, "the new folders to go")


@pytest.mark.parametrize("counts", [{"shards": 0}, {"shards": 1025}, {"replicas": 0}, {"replicas": 6}])
def test_numbers_out_of_range_are_refused(servers, counts):
    with pytest.raises(embedps.InvalidArgument, match=next(iter(counts))):
        scale(servers, **counts)


@pytest.mark.parametrize("counts", [{"shards": 1}, {"replicas": 2}])
@pytest.mark.parametrize("lack", ["memory budget", "memory", "disk"])
def test_room_is_checked_first(servers, monkeypatch, counts, lack):
    if lack == "memory budget":
        servers._template = replace(servers._template, memory_budget=1000)
    elif lack == "memory":
        servers._machine = replace(servers._machine, free_memory=lambda: 1000)
    else:
        monkeypatch.setattr(type(servers._machine.disk), "free", lambda *_: 1000)
    with pytest.raises(embedps.CapacityExceeded, match=f"the cluster is as it was: .* {lack} on"):
        scale(servers, **counts)


def test_it_is_given_up_if_the_new_shards_never_start(servers):
    with servers._lock:
        scaling = Scaling(servers, timeout=1, shards=3)
        assert scaling.ask().scaling.phase == "starting"
        with pytest.raises(embedps.Error, match="no progress for 1 s: shard 0 at no address yet"):
            scaling.finish()
    servers.restart_coordinator()
    with pytest.raises(embedps.Error, match="no progress"):
        scaling.finish()


def test_it_is_cancelled_between_switches_that_fail(servers, monkeypatch, caplog):
    def fail(_self):
        yield embedps.Unavailable("as the test wants")

    monkeypatch.setattr(LastRound, "steps", fail)
    scaling, cluster = Scaling(servers, shards=3), described(servers).id
    scaling.ask()
    wait_until(lambda: caplog.text.count("the old shards go on for now") >= 2)
    servers.restart_coordinator()
    ask(servers.address, "CancelScaling", cluster=cluster)
    with pytest.raises(embedps.Error, match="it was cancelled"):
        scaling.finish()
    with pytest.raises(embedps.NotFound, match="no scaling is under way"):
        ask(servers.address, "CancelScaling", cluster=cluster)


def test_a_switch_that_keeps_failing_ends_it(servers, monkeypatch):
    monkeypatch.setattr(LastRound, "steps", lambda _self: iter([embedps.Unavailable("no luck")]))
    with pytest.raises(embedps.Error, match=r"failed 8 times: .* no luck"):
        scale(servers, shards=3)


def test_a_table_too_small_for_so_many_shards_is_named(servers):
    with embedps.connect(servers.address) as client:
        client.create_table("tiny", 1, capacity=2)
        with pytest.raises(embedps.InvalidArgument, match="'tiny' has a capacity of 2"):
            client.scale(shards=3)


@pytest.mark.parametrize(("counts", "restarts"), [({"shards": 3}, False), ({"replicas": 2}, True)])
def test_a_shard_without_its_folder_can_still_be_mended_afterwards(counts, restarts):
    with Servers(shards=2) as servers, embedps.connect(servers.address) as client:
        add(table := sums_table(client), 1)
        client.checkpoint("saved")
        shutil.rmtree(servers.shard_configs[0].folder)
        if restarts:
            servers.restart_shard(0)
        with pytest.raises(embedps.DataLoss):
            client.scale(**counts)
        if not restarts:
            client.checkpoint("saved", overwrite=True)
            servers.restart_shard(0)
        client.restore("saved")
        assert sums(table) == [1]


def test_no_catalog_is_rebuilt_by_accident_from_shards_that_have_retired():
    with Servers(shards=2) as servers, embedps.connect(servers.address) as client:
        add(table := sums_table(client), 1)
        retirement = RetireRequest(cluster=described(servers).id, epoch=1, number=1)
        servers.stop_coordinator()
        for server in servers.shards:
            server._shard.control.retire(retirement)
        shutil.rmtree(servers.coordinator_config.folder)
        servers.start_coordinator()
        with pytest.raises(embedps.InvalidArgument, match="handed their rows to new ones"):
            ask(servers.address, "RebuildCatalog")
        ask(servers.address, "RebuildCatalog", accept_loss=True)
        assert sums(table) == [1]
