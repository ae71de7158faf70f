"""The commands and environment of compose.yaml, on three hosts made of namespaces."""

import json
import re
import select
from pathlib import Path

import numpy as np
import pytest

from tests.support.compose_hosts import NODES, SERVICES, UNSHARE, ComposeHosts
from tests.support.nodes import can_unshare

TRAINER = ("python", "-P", Path(__file__).parents[1] / "support" / "tally_trainer.py")
PARTITION_S = 4


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    if not can_unshare("--net", *UNSHARE):
        pytest.skip("cannot make network, mount and process namespaces: that takes root, unshare and ip")
    with ComposeHosts(tmp_path_factory.mktemp("hosts")) as hosts:
        assert hosts.start("tokens").wait() == 0
        hosts.publish_ports()
        for name in NODES:
            hosts.start(name)
        hosts.wait_for_output("head", "serving at head:7780")
        yield hosts


def ask(process, line):
    print(line, file=process.stdin, flush=True)


def all_step(trainers):
    for trainer in trainers:
        ask(trainer, "step")
    assert [trainer.stdout.readline() for trainer in trainers] == ["stepped\n"] * len(trainers)


def test_each_health_check_passes_on_its_own_host(hosts):
    for name in NODES:
        assert "SERVING" in hosts.run(name, *SERVICES[name]["healthcheck"]["test"][1:])


def test_the_demo_service_beats_the_mean(hosts):
    assert hosts.start("demo").wait() == 0, hosts.output("demo")
    rmse, baseline = re.search(r"RMSE (\S+) .*mean: (\S+)\)", hosts.output("demo")).groups()
    assert float(rmse) < float(baseline)


def test_training_outlives_a_partition_a_node_and_the_head(hosts):
    token_file = hosts.volume("token") / "value"
    trainers = [
        hosts.beside("demo", *TRAINER, "head:7780", token_file, 1),
        hosts.on_docker_host(*TRAINER, "127.0.0.1:7780", token_file, 2),
    ]
    all_step(trainers)

    hosts.set_cable("shard-1", plugged=False)
    ask(trainers[0], "step")
    assert not select.select([trainers[0].stdout], [], [], PARTITION_S)[0], "the partition stopped nobody"
    hosts.set_cable("shard-1", plugged=True)
    assert trainers[0].stdout.readline() == "stepped\n"
    all_step(trainers)

    hosts.kill("shard-0")
    hosts.start("shard-0")
    all_step(trainers)
    hosts.wait_for_output("shard-0", "ended with its node")

    hosts.kill("head")
    all_step(trainers)
    hosts.start("head")
    hosts.wait_for_output("head", "serving at head:7780", count=2)
    all_step(trainers)

    for trainer in trainers:
        ask(trainer, "pause")
    tallies = [json.loads(trainer.stdout.readline()) for trainer in trainers]
    ask(trainers[0], "rows")
    assert json.loads(trainers[0].stdout.readline()) == np.sum(tallies, axis=0).tolist()
    for name in NODES:
        held = [folder.name for folder in hosts.volume(name).glob("shard-*")]
        assert held == ([] if name == "head" else [name])


def test_logs_come_from_every_host_and_hold_no_token(hosts):
    printed = hosts.run("head", "psctl", "logs", "--json")
    assert {json.loads(line)["source"] for line in printed.splitlines()} == {
        "node",
        "coordinator",
        "shard-0",
        "shard-1",
    }
    for volume in ("token", "join-token"):
        secret = (hosts.volume(volume) / "value").read_text()
        assert len(secret) >= 32
        assert secret not in printed + "".join(hosts.output(name) for name in NODES)


def test_down_ends_every_node_cleanly(hosts):
    hosts.run("head", "psctl", "down")
    assert [hosts.wait(name) for name in NODES] == [0, 0, 0]
    for name in ("shard-0", "shard-1"):
        assert f"{name} stopped cleanly" in hosts.output(name).rsplit("is up as process", 1)[1]
