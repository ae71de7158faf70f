"""A head and two nodes, each at a loopback address of its own, through one life. The tests run in order."""

import itertools
import json
import shutil

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import embedps
from embedps._wire.channel import open_channel
from embedps.v1 import nodes_pb2
from tests.cluster.test_isolation import is_loopback, listening_addresses
from tests.service.test_token import status_of
from tests.support.freezing import freeze
from tests.support.machines import Machines, training
from tests.support.nodes import living, psctl
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SHARDS = 3


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    with Machines(tmp_path_factory.mktemp("nodes"), SHARDS) as machines:
        machines.join("a", "127.0.0.2")
        machines.wait_for("a", "waiting for the head")
        machines.up()
        machines.wait_for("a", "joined")
        yield machines


@pytest.fixture(scope="module")
def client(machines):
    machines.join("b", "127.0.0.3")
    machines.wait_for("head", "serving at")
    with embedps.connect(machines.address, token="rows", timeout=120) as client:
        client.create_table("sums", 1, 1000, optimizer=embedps.optim.SGD(1.0), initializer="zeros")
        yield client


def shards(client):
    wait_until(lambda: client.status().healthy, "every shard to serve")
    return [(shard.node, shard.pid) for shard in client.status().shards]


def test_nodes_are_live_but_not_ready_while_they_wait_for_the_others(machines):
    for name in ("head", "a"):
        assert [machines.page(name, path)[0] for path in ("/live", "/ready", "/")] == [200, 503, 404]
    assert "NOT_SERVING" in psctl("health", "--http-port", machines.http_port, expect=3).stdout


def test_a_node_with_another_join_token_is_refused(machines, tmp_path):
    env = {**machines.env, "EMBEDPS_JOIN_TOKEN": "rows"}
    refusal = psctl("join", f"127.0.0.1:{machines.join_port}", "--data-dir", tmp_path, env=env, expect=4)
    assert "another join token" in refusal.stderr


def test_every_call_between_head_and_node_needs_the_join_token(machines):
    (own,) = {
        each.laddr.port
        for process in machines.processes("a")
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN and each.laddr.ip.endswith("127.0.0.2")
    } - {machines.http_port}
    addresses = {"Head": f"127.0.0.1:{machines.join_port}", "Node": f"127.0.0.2:{own}"}
    for name, service in nodes_pb2.DESCRIPTOR.services_by_name.items():
        with open_channel(addresses[name]) as channel:
            for method, header in itertools.product(service.methods, [None, "Bearer rows"]):
                assert status_of(channel, method, header) == grpc.StatusCode.UNAUTHENTICATED


def test_shards_go_round_the_nodes_and_each_node_has_one_page_of_metrics(machines, client):
    assert [node for node, _ in shards(client)] == ["127.0.0.2", "127.0.0.3", "127.0.0.2"]
    assert [machines.page(name, "/ready")[0] for name in ("head", "a", "b")] == [200] * 3
    psctl("health", "--http-port", f"127.0.0.3:{machines.http_port}", env=machines.env)
    psctl("health", "--http-port", machines.http_port, "--address", machines.address, expect=2)
    families = list(text_string_to_metric_families(machines.page("a", "/metrics")[1]))
    samples = {family.name: family.samples for family in families}
    assert len(samples) == len(families)
    assert [sample.labels["shard"] for sample in samples["embedps_table_rows"]] == ["0", "2"]
    for name in ("embedps_process_up", "process_resident_memory_bytes"):
        assert [sample.labels["process"] for sample in samples[name] if sample.value] == [
            "shard-0",
            "shard-2",
        ]
    assert "embedps_shards_up 3.0" in machines.page("head", "/metrics")[1]


def test_ray_listens_on_loopback_alone(machines, client):
    ray = [process for process in machines.processes("b") if process.name() in ("raylet", "gcs_server")]
    assert len(ray) == 2
    assert all(map(is_loopback, listening_addresses(ray)))


def test_a_frozen_shard_makes_its_node_unready_and_the_head_restarts_it(machines, client):
    before = shards(client)
    with training(client):
        freeze(before[2][1])
        assert machines.page("a", "/ready") == (503, "not serving: shard-2\n")
        restarted = psctl("shard", "restart", 2, env=machines.env).stdout
    after = shards(client)
    assert (after[:2], restarted.split()[-1]) == (before[:2], str(after[2][1]))
    records = map(json.loads, psctl("logs", "--json", env=machines.env).stdout.splitlines())
    assert {record["source"] for record in records} == {
        "node",
        "coordinator",
        "shard-0",
        "shard-1",
        "shard-2",
    }


def test_a_node_returns_at_another_address_and_restarts_nobody_else(machines, client):
    before, coordinator = shards(client), client.status().coordinator.pid
    with training(client):
        machines.kill("b")
        assert "shard-1: it does not answer" in psctl("logs", env=machines.env).stderr
        machines.join("b", "127.0.0.4")
        client.create_table("made_meanwhile", 1, 10)
    after = shards(client)
    assert (after[0], after[1][0], after[2]) == (before[0], "127.0.0.4", before[2])
    assert client.status().coordinator.pid == coordinator


def test_a_head_that_is_killed_and_returns_restarts_no_shard(machines, client):
    before = shards(client)
    with training(client):
        machines.kill("head")
        machines.wait_for("a", "the head does not answer")
        assert machines.page("a", "/ready")[0] == 200
        machines.up()
        machines.wait_for("head", "serving at")
    assert shards(client) == before


def test_a_copy_of_a_running_node_gets_no_shard(machines, client):
    before = shards(client)
    shutil.copytree(machines.folder / "b", machines.folder / "twin")
    machines.join("twin", "127.0.0.5")
    machines.wait_for("twin", "or a copy of it, was in use on 127.0.0.4")
    machines.wait_for("twin", "shard-1 runs on another node")
    assert (machines.stop("twin"), shards(client)) == (0, before)


def test_the_copy_never_stands_in_even_under_a_new_head(machines, client):
    with training(client):
        assert (machines.stop("b"), machines.stop("head")) == (0, 0)
        machines.up()
        machines.join("twin", "127.0.0.5")
        machines.wait_for("head", "shard-1 is waiting for the node that has its folder")
        machines.wait_for("twin", "joined")
        assert machines.stop("twin") == 0
        machines.join("b", "127.0.0.4")
        assert shards(client)[1][0] == "127.0.0.4"


def test_other_settings_on_the_head_reach_the_shards(machines, client):
    with training(client):
        assert machines.stop("head") == 0
        machines.up("--memory-budget=64MiB")
        machines.wait_for("head", "serving at")
        shards(client)
        assert [shard.memory_budget for shard in client.status().shards] == [64 << 20] * SHARDS


def listed(machines):
    return {
        node["name"]: (node["state"], node["replicas"])
        for node in machines.psctl("node", "list", "--json").json
    }


def test_a_node_joins_and_takes_a_replica_and_the_shards_of_a_scaling(machines, client):
    with training(client):
        with pytest.raises(embedps.InvalidArgument, match="too few"):
            client.scale(replicas=3)
        machines.join("c", "127.0.0.6")
        machines.wait_for("c", "joined")
        assert machines.psctl("rebalance").stdout.startswith("moved 1 replica")
        assert [node for node, _ in shards(client)] == ["127.0.0.2", "127.0.0.4", "127.0.0.6"]
        client.scale(shards=2)
    folders = {"a": ["shard-0-epoch-2"], "b": ["shard-1-epoch-2"]}
    wait_until(lambda: machines.folders() == folders, "the old folders to go")
    assert 'embedps_process_up{process="shard-1"} 1.0' in machines.page("b", "/metrics")[1]


def test_a_drained_node_hands_its_shard_on_and_a_new_head_remembers(machines, client):
    with training(client):
        assert "psctl node drain" in machines.psctl("node", "remove", "127.0.0.2", expect=2).stderr
        assert (
            "moving shard-0 from 127.0.0.2 to 127.0.0.6"
            in machines.psctl("node", "drain", "127.0.0.2").stderr
        )
        before = shards(client)
        machines.kill("head")
        machines.up("--memory-budget=64MiB")
        machines.wait_for("head", "it has 2 shards, not 3 shards")
        machines.wait_for("head", "with 2 shards")
    assert shards(client) == before
    assert listed(machines) == {
        "127.0.0.2": ("drained", []),
        "127.0.0.4": ("up", ["shard-1"]),
        "127.0.0.5": ("away", []),
        "127.0.0.6": ("up", ["shard-0"]),
    }
    assert machines.folders() == {"b": ["shard-1-epoch-2"], "c": ["shard-0-epoch-2"]}
    for host in ("127.0.0.2", "127.0.0.5"):
        machines.psctl("node", "remove", host)
    machines.wait_for("a", "has been removed from the cluster")
    assert list(listed(machines)) == ["127.0.0.4", "127.0.0.6"]


def test_down_ends_every_node_cleanly(machines, client):
    processes = [process for name in machines.running for process in machines.processes(name)]
    assert not psctl("down", env=machines.env).stderr
    assert [process.wait(60) for process in machines.running.values()] == [0, 0, 0, 0]
    assert not living(processes)
    assert (
        "shard-1-epoch-2 stopped cleanly" in (machines.folder / "b.out").read_text().rsplit("is up as", 1)[1]
    )
