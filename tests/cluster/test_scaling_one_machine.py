"""A data folder of the release, which grows and shrinks under one psctl up. The tests run in order."""

import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps_server import LocalCluster
from tests.durability.test_golden import EXPECTED, GOLDEN
from tests.support.machines import Machines, training
from tests.support.nodes import living
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def up(machine):
    machine.start("head", "127.0.0.1", "up", "--shards=2", f"--port={machine.port}")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with Machines(tmp_path_factory.mktemp("machine"), shards=2, replicas=2) as machine:
        shutil.copytree(GOLDEN / "data", machine.folder / "head")
        up(machine)
        machine.wait_for("head", "serving at")
        yield machine


@pytest.fixture(scope="module")
def client(machine):
    with embedps.connect(machine.address, token="rows", timeout=120) as client:
        client.create_table("sums", 1, 1000, optimizer=embedps.optim.SGD(1.0), initializer="zeros")
        yield client


def wait_for_folders(machine, *names):
    wait_until(lambda: machine.folders() == {"head": sorted(names)}, names)


def test_second_copies_come_beside_shards_that_go_on_and_share_their_memory(machine, client):
    before = client.status().shards
    with training(client):
        client.scale(replicas=2)
    assert [shard.pid for shard in client.status().shards] == [shard.pid for shard in before]
    wait_until(lambda: client.status().shards[0].memory_budget < before[0].memory_budget, "a smaller budget")
    assert [digest.replicas for digest in client.verify()] == [2, 2]


def test_a_third_shard_comes_though_the_coordinator_dies_and_a_port_is_taken(machine, client):
    ids = [id_ for part in EXPECTED["tables"]["ftrl"] for id_ in part["ids"]]
    # It is full, and other shards would each have too little room for their share.
    client.table("ftrl").alter(capacity=100)
    rows = client.table("ftrl").get(ids, insert=False)
    with (
        socket.create_server(("127.0.0.1", machine.port + 7)),
        training(client),
        ThreadPoolExecutor() as pool,
    ):
        scaling = pool.submit(client.scale, shards=3, replicas=1)
        wait_until(lambda: "epoch" in str(machine.folders()), "the new shards to start")
        os.kill(client.status().coordinator.pid, signal.SIGKILL)
        scaling.result()
        assert "serves again" in machine.psctl("shard", "restart", 2).stdout
    np.testing.assert_array_equal(client.table("ftrl").get(ids, insert=False), rows)
    wait_for_folders(machine, "shard-0-epoch-2", "shard-1-epoch-2", "shard-2-epoch-2")
    assert [int(shard.address.split(":")[1]) - machine.port for shard in client.status().shards] == [5, 8, 9]
    assert "shard-2-epoch-2 is up" in machine.psctl("logs", "shard-2").stdout
    assert machine.page("head", "/ready")[0] == 200
    page = machine.page("head", "/metrics")[1]
    assert (page.count("embedps_process_up{"), page.count('embedps_process_up{process="shard-')) == (4, 3)
    assert len([each for each in machine.processes("head") if "ShardActor" in " ".join(each.cmdline())]) == 3


def test_a_machine_that_dies_in_a_scaling_finishes_it_though_it_is_given_the_first_numbers(machine, client):
    with training(client), ThreadPoolExecutor() as pool:
        scaling = pool.submit(client.scale, shards=1)
        wait_until(lambda: "epoch-3" in str(machine.folders()), "the new shard to start")
        machine.kill("head")
        up(machine)
        machine.wait_for("head", "this cluster has been scaled")
        scaling.result()
    wait_for_folders(machine, "shard-0-epoch-3")
    assert "only replicas on joined nodes" in machine.psctl("node", "drain", "127.0.0.1", expect=2).stderr
    machine.wait_for("head", "serving at")
    processes = machine.processes("head")
    assert not machine.psctl("down").stderr
    assert (machine.running["head"].wait(60), living(processes)) == (0, [])


def test_a_local_cluster_takes_the_folders_numbers_and_refuses_what_is_unclear(machine, capfd):
    data = machine.folder / "head"
    with pytest.raises(embedps.InvalidArgument, match="scaled to 1 shard"):
        LocalCluster(shards=5, data_dir=data)
    with pytest.raises(embedps.InvalidArgument, match="never be in step"):
        LocalCluster(data_dir=data, replicas=2, min_replicas=2)
    # As after a kill between the catalog's commit and the launcher's notice of it.
    stale, old_shard = (data / "placement.json").read_bytes(), machine.folder / "old"
    shutil.copytree(data / "shard-0-epoch-3", old_shard)
    old_catalog = shutil.copytree(data / "coordinator", machine.folder / "old-catalog")
    with LocalCluster(data_dir=data) as cluster, embedps.connect(cluster.address) as client:
        assert (len(client.status().shards), "scaled" in capfd.readouterr().err) == (1, False)
        rows = client.table("sums").get(range(64), insert=False)
        client.scale(shards=2)
        wait_for_folders(machine, "shard-0-epoch-4", "shard-1-epoch-4")
    (data / "placement.json").write_bytes(stale)
    old_shard.rename(data / "shard-0-epoch-3")
    (data / "coordinator").rename(machine.folder / "coordinator")
    with pytest.raises(embedps.DataLoss, match="epochs 3, 4"):
        LocalCluster(data_dir=data)
    old_catalog.rename(data / "coordinator")
    with pytest.raises(embedps.DataLoss, match="older than the folder shard-0-epoch-4"):
        LocalCluster(data_dir=data)
    shutil.rmtree(data / "coordinator")
    (machine.folder / "coordinator").rename(data / "coordinator")
    with LocalCluster(data_dir=data) as cluster, embedps.connect(cluster.address) as client:
        np.testing.assert_array_equal(client.table("sums").get(range(64), insert=False), rows)
        wait_for_folders(machine, "shard-0-epoch-4", "shard-1-epoch-4")
