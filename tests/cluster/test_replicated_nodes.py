"""A head and two nodes with a replica each, whose catalog moves to etcd. The tests run in order."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import embedps
from embedps_server.config import EtcdAccess
from embedps_server.coordinator.etcd import Etcd as Gateway
from embedps_server.launch.nodes.orders import keep_orders, kept_orders
from tests.support.cli import psctl_at
from tests.support.etcd import Etcd
from tests.support.kubernetes import need, run
from tests.support.machines import IDS, Machines, training
from tests.support.nodes import living, psctl
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PASSWORD = "open sesame"
NODES = {"a": "127.0.0.2", "b": "127.0.0.3"}


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    """With TLS and a login. `catalog` is the head's option, and `access` are every node's."""
    need("openssl")
    folder = tmp_path_factory.mktemp("etcd")
    cert, key, password = (str(folder / name) for name in ("cert.pem", "key.pem", "password"))
    request = ("req", "-x509", "-nodes", "-newkey", "rsa:2048", "-days", "1", "-subj", "/O=test")
    run("openssl", *request, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert)
    Path(password).write_text(PASSWORD + "\n")
    tls = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
    with Etcd(folder, *tls, "--bcrypt-cost=4", scheme="https") as etcd:
        gateway = Gateway(EtcdAccess((etcd.endpoint,), "test", cert, cert, key))
        gateway.call("auth/user/add", {"name": "root", "password": PASSWORD})
        gateway.call("auth/user/grant", {"user": "root", "role": "root"})
        gateway.call("auth/enable", {})
        files = {"ca": cert, "cert": cert, "key": key, "user": "root", "password-file": password}
        access = [f"--etcd-{name}={value}" for name, value in files.items()]
        yield SimpleNamespace(catalog=f"--catalog=etcd://{etcd.endpoint}/test", access=access)


@pytest.fixture(scope="module")
def machines(etcd, tmp_path_factory):
    with Machines(tmp_path_factory.mktemp("nodes"), shards=1, replicas=2) as machines:
        machines.up("--replicas=2")
        for name, host in NODES.items():
            machines.join(name, host, f"--zone={name}", *etcd.access)
        machines.wait_for("head", "serving at")
        machines.wait_for("a", "the options for etcd have no effect")
        yield machines


@pytest.fixture(scope="module")
def client(machines):
    with embedps.connect(machines.address, token="rows", timeout=120) as client:
        client.create_table("sums", 1, 1000, optimizer=embedps.optim.SGD(1.0), initializer="zeros")
        yield client


def replicas(client):
    status = wait_until(lambda: (status := client.status()).healthy and status, "all to be in step")
    return [(replica.node, replica.pid) for replica in status.shards[0].replicas]


def test_a_head_that_lost_its_disk_finds_the_replicas_and_rebuilds_the_catalog(machines, client):
    before = replicas(client)
    assert [node for node, _ in before] == list(NODES.values())
    with training(client):
        machines.kill("head")
        shutil.rmtree(machines.folder / "head")
        machines.up("--replicas=2")
        wait_until(
            lambda: (
                "catalog rebuild"
                in psctl_at(machines.address)("status", expect=None, EMBEDPS_TOKEN="rows").stderr
            )
        )
        assert "sums" in psctl("catalog", "rebuild", env=machines.env).stdout
        machines.wait_for("head", "serving at")
    assert replicas(client) == before


def test_the_catalog_moves_to_etcd_and_a_node_takes_over_from_the_head(machines, client, etcd):
    before = replicas(client)
    with training(client):
        assert machines.stop("head") == 0
        machines.up(etcd.catalog, *etcd.access)
        machines.wait_for("head", "with 1 shard of 2 replicas")
        wait_until(lambda: len(client.status().coordinator.standbys) == 2, "the standbys")
        machines.kill("head")
        client.create_table("made_meanwhile", 1, 10)
    assert replicas(client) == before
    assert client.status().coordinator.address.partition(":")[0] in NODES.values()


def test_all_nodes_start_again_without_the_head_and_one_without_its_folder(machines, client, etcd):
    rows = client.table("sums").get(IDS)
    backup = next(each for each in client.status().shards[0].replicas if each.role == "backup")
    for name in sorted(NODES, key=lambda name: NODES[name] != backup.node):
        machines.kill(name)
    shutil.rmtree(backup.folder)
    for name, host in NODES.items():
        # As if the head had died before it told the nodes of each other.
        orders = kept_orders(machines.folder / name)
        del orders.coordinators[:]
        keep_orders(machines.folder / name, orders)
        machines.join(name, host, *etcd.access)
    assert [node for node, _ in replicas(client)] == list(NODES.values())
    np.testing.assert_array_equal(client.table("sums").get(IDS), rows)
    assert [digest.replicas for digest in client.verify()] == [2]


def test_a_head_that_returns_as_a_standby_still_decides_the_options(machines, client, etcd):
    with training(client):
        machines.up(etcd.catalog, *etcd.access, "--memory-budget=64MiB")
        wait_until(lambda: client.status().shards[0].memory_budget == 64 << 20, "the new budget")
        replicas(client)


def test_psctl_restart_replaces_every_process_and_keeps_the_primary(machines, client):
    def coordinators():
        logs = (machines.folder / name / "logs" / "coordinator.log" for name in machines.running)
        return [re.findall(r"coordinator is up as process (\d+)", log.read_text())[-1] for log in logs]

    wait_until(lambda: len(client.status().coordinator.standbys) == 2, "the standbys")
    before, old, primary = replicas(client), coordinators(), client.status().shards[0].node
    with training(client):
        assert psctl("restart", env=machines.env).stdout.endswith("restarted all 5 processes\n")
        status = client.status()
    assert (status.healthy, status.shards[0].node) == (True, primary)
    assert set(before).isdisjoint(replicas(client))
    assert set(old).isdisjoint(coordinators())


def test_a_node_hands_its_primary_over_before_it_stops(machines, client, etcd):
    def failovers():
        return sum(
            log.read_text().count("does not answer: shard") for log in machines.folder.glob("*/logs/coo*.log")
        )

    (name,) = (name for name, host in NODES.items() if host == client.status().shards[0].node)
    before = failovers()
    with training(client):
        assert machines.stop(name) == 0
    assert "handed shard 0 over" in (machines.folder / name / "logs" / "node.log").read_text()
    assert failovers() == before
    machines.join(name, NODES[name], *etcd.access)
    replicas(client)


def test_a_standby_finishes_a_scaling_and_gives_up_a_lost_node(machines, client, etcd):
    hosts = {**NODES, "c": "127.0.0.4"}
    machines.join("c", hosts["c"], *etcd.access)
    wait_until(lambda: len(client.status().coordinator.standbys) == 3, "the standbys")
    with training(client), ThreadPoolExecutor() as pool:
        scaling = pool.submit(client.scale, shards=2)
        wait_until(lambda: "epoch" in str(machines.folders()), "the new shards to start")
        os.kill(client.status().coordinator.pid, signal.SIGKILL)
        assert scaling.result().shards == 2
        wait_until(lambda: sum(map(len, machines.folders().values())) == 4, "the old folders to go")
        replicas(client)
        machines.kill("c")
        wait_until(
            lambda: not machines.psctl("node", "remove", hosts["c"], expect=None).stderr, "the failover"
        )
        replicas(client)
        machines.psctl("rebalance")
    status = wait_until(lambda: (status := client.status()).healthy and status)
    assert sorted(shard.node for shard in status.shards) == list(NODES.values())
    assert [digest.replicas for digest in client.verify()] == [2, 2]


def test_down_through_a_standby_ends_every_node_cleanly(machines, client):
    standbys = wait_until(lambda: len(found := client.status().coordinator.standbys) == 2 and found)
    processes = [process for name in machines.running for process in machines.processes(name)]
    assert not psctl("down", "--address", ",".join(standbys), env=machines.env).stderr
    assert [process.wait(60) for process in machines.running.values()] == [0, 0, 0]
    assert not living(processes)
    files = [file for file in machines.folder.rglob("*") if file.is_file()]
    assert [file for file in files if PASSWORD.encode() in file.read_bytes()] == []
