"""compose.yaml as Compose reads it. This needs no engine."""

import json
from pathlib import Path

import pytest

from tests.support.compose import NO_COMPOSE, NODES, REPLICATED_FILE, Stack, compose_program


@pytest.fixture(scope="module")
def services():
    if not compose_program():
        pytest.skip(NO_COMPOSE)
    stack = Stack(BASE_IMAGE="another/base:1", EMBEDPS_HEAD_MEMORY="3g", EMBEDPS_SHARD_MEMORY="9g")
    return json.loads(stack("--profile", "*", "config", "--format", "json"))["services"]


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    # Clients are sent to a shard's own port number.
    assert all(int(port["published"]) == port["target"] for port in ports)


def test_each_node_publishes_the_ports_that_it_may_use(services):
    for name in ("shard-0", "shard-1", "shard-2"):
        (option,) = (word for word in services[name]["command"] if word.startswith("--ports="))
        ranges = [part.split("-") for part in option.removeprefix("--ports=").split(",")]
        ports = {port for ends in ranges for port in range(int(ends[0]), int(ends[-1]) + 1)}
        sockets = {port - 7780 + 8880 for port in ports}
        assert {port["target"] for port in services[name]["ports"]} == ports | sockets


def test_every_mounted_file_exists(services):
    mounts = [volume for service in services.values() for volume in service.get("volumes", ())]
    assert {Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind"} == {True}


def test_the_variables_reach_the_services_and_each_has_a_limit(services):
    assert services["head"]["build"]["args"] == {"BASE_IMAGE": "another/base:1"}
    limits = {name: int(service["mem_limit"]) for name, service in services.items()}
    assert [limits[name] >> 30 for name in NODES] == [3, 9, 9]


def test_replicated_nodes_have_a_volume_each_and_only_they_reach_etcd(services):
    printed = Stack(file=REPLICATED_FILE)("--profile", "*", "config", "--format", "json")
    replicated, members = json.loads(printed)["services"], ["head", "node-0", "node-1", "node-2"]
    for name in members:
        volumes = {each["target"]: each["source"] for each in replicated[name]["volumes"]}
        assert volumes["/var/lib/embedps/data"] == name
        assert replicated[name]["read_only"]
        assert not replicated[name].get("ports")
    beside_etcd = {name for name, each in replicated.items() if "catalog" in each.get("networks", ())}
    assert (beside_etcd, list(replicated["etcd"]["networks"])) == ({"etcd", "node-3", *members}, ["catalog"])
    (settings,) = (each["source"] for each in replicated["prometheus"]["volumes"] if each["type"] == "bind")
    assert all(f"{name}:7778" in Path(settings).read_text() for name in members)
