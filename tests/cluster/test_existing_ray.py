"""psctl up --ray-address, onto hosts on which `ray start` runs. The tests run in order."""

import json
import shlex

import pytest

from tests.support.hosts import Hosts, can_make_hosts
from tests.support.ray_hosts import FIRST, RAY_HEAD, SECOND, THIRD, start_ray

pytestmark = pytest.mark.slow

PUT = """
import embedps
with embedps.connect("127.0.0.1:7780") as client:
    client.create_table("t", 1, 100).put(list(range(20)), [[float(row)] for row in range(20)])
"""
GET = """
import embedps, json
with embedps.connect("127.0.0.1:7780") as client:
    rows = client.table("t").get(list(range(20)), insert=False)[:, 0].tolist()
    print(json.dumps([rows, sorted(shard.node for shard in client.status().shards)]))
"""
LIST_ACTORS = """
import ray
ray.init("auto", logging_level="ERROR")
print(ray.util.list_named_actors(all_namespaces=True))
"""
AWAIT_ONE_NODE = """
import ray, time
ray.init("auto", logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) > 1:
    time.sleep(0.1)
"""
UP = f"psctl up --ray-address={RAY_HEAD}:6379 --host=0.0.0.0 --insecure"
DOWN = f"psctl down --ray-address={RAY_HEAD}:6379"


def python(host, program):
    return host.run(f"python -W ignore::FutureWarning -c {shlex.quote(program)}")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    if not can_make_hosts():
        pytest.skip("cannot make network, mount and process namespaces: that takes root, unshare and ip")
    with Hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        start_ray(hosts, RAY_HEAD, "one")
        start_ray(hosts, FIRST, "other")
        yield hosts


def assert_rows_are_on(host, *ips):
    assert json.loads(python(host, GET)) == [list(range(20)), list(ips)]


def test_shards_spread_outlive_the_command_and_down_leaves_ray_running(hosts):
    host = hosts[FIRST]
    assert "with 2 shards" in host.run(UP)
    python(host, PUT)
    assert_rows_are_on(host, RAY_HEAD, FIRST)
    assert "already runs embedps" in hosts[RAY_HEAD].run(UP, expect=6)
    host.run("psctl down")
    assert python(host, LIST_ACTORS) == "[]\n"
    assert [folder.name for folder in hosts.disk("other").glob("shard-*")] == ["shard-1"]


def test_without_the_coordinators_node_each_command_says_the_way_out(hosts):
    hosts[FIRST].run(UP)
    hosts[FIRST].kill()
    python(hosts[RAY_HEAD], AWAIT_ONE_NODE)
    assert "--ray-address" in hosts[RAY_HEAD].run("psctl down", expect=3)
    assert "the catalog is not on this node" in hosts[RAY_HEAD].run(UP, expect=6)


def test_up_takes_over_where_the_catalog_has_come_back(hosts):
    host = start_ray(hosts, SECOND, "other")
    folder = hosts.disk("other") / "shard-1"
    aside = folder.rename(folder.with_name("aside"))
    assert "which is not in this Ray cluster" in host.run(UP, expect=3)
    assert "shard-0" in python(host, LIST_ACTORS)
    aside.rename(folder)
    assert "its coordinator is lost" in host.run(UP)
    assert_rows_are_on(host, RAY_HEAD, SECOND)


def test_down_through_ray_needs_no_coordinator_and_keeps_the_rows(hosts):
    hosts[SECOND].kill()
    printed = hosts[RAY_HEAD].run(DOWN)
    assert "coordinator did not answer" in printed
    assert "shard-0 did not answer" not in printed
    assert python(hosts[RAY_HEAD], LIST_ACTORS) == "[]\n"
    assert "runs no embedps" in hosts[RAY_HEAD].run(DOWN, expect=5)
    python(hosts[RAY_HEAD], AWAIT_ONE_NODE)
    host = start_ray(hosts, THIRD, "other")
    host.run(UP)
    assert_rows_are_on(host, RAY_HEAD, THIRD)
