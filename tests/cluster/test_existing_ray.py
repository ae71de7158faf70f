"""psctl up --ray-address, onto two hosts on which `ray start` runs."""

import json
import secrets
import shlex

import pytest

from tests.support.compose_hosts import UNSHARE, ComposeHosts
from tests.support.nodes import can_unshare

# `ray start` looks for its own address with a socket aimed at a public one, even when it is given the
# address. The setting that prevents this also forbids joining, so it is lifted for the command alone.
RAY = """
import sys
from ray._private import ray_constants, services
from ray.scripts import scripts
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: sys.argv[-1]
scripts.main()
"""
PUT_AND_LIST = """
import embedps, json
with embedps.connect("head:7780") as client:
    client.create_table("t", 1, 100).put(list(range(20)), [[1.0]] * 20)
    print(json.dumps([[shard.node, shard.rows] for shard in client.status().shards]))
"""
LIST_ACTORS = """
import ray
ray.init("auto", logging_level="ERROR")
print(sum(node["Alive"] for node in ray.nodes()), ray.util.list_named_actors(all_namespaces=True))
"""


def run(shell, command):
    print(f'{command} </dev/null; echo "exit $?"', file=shell.stdin, flush=True)
    lines = []
    while (line := shell.stdout.readline()) and not line.startswith("exit "):
        lines.append(line)
    assert line == "exit 0\n", "".join(lines)
    return "".join(lines)


def start_ray(hosts, name, token, role):
    """A shell on the host, whose Ray contacts nothing but the other one."""
    shell = hosts.beside(name, "sh")
    run(shell, f"export RAY_AUTH_MODE=token RAY_AUTH_TOKEN={token} RAY_USAGE_STATS_ENABLED=0")
    run(shell, "export RAY_USAGE_STATS_REPORT_URL= RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0")
    run(shell, "echo 'provider: {type: local}' > /var/tmp/ray_bootstrap_config.yaml")
    small = "--num-cpus=0 --object-store-memory=80000000 --include-log-monitor=false"
    ray = f"HOME=/var/tmp python -c {shlex.quote(RAY)}"
    run(shell, f"{ray} start {role} {small} --node-ip-address {hosts.ips[name]}")
    return shell


def test_shards_spread_outlive_the_command_and_down_leaves_ray_running(tmp_path):
    if not can_unshare("--net", *UNSHARE):
        pytest.skip("cannot make network, mount and process namespaces: that takes root, unshare and ip")
    with ComposeHosts(tmp_path) as hosts:
        assert hosts.start("tokens").wait() == 0
        token, address = secrets.token_hex(16), f"{hosts.ips['head']}:6379"
        head = start_ray(hosts, "head", token, "--head --include-dashboard=false --no-monitor")
        start_ray(hosts, "shard-0", token, f"--address={address}")

        assert "with 2 shards" in run(head, f"psctl up --ray-address={address} --host=0.0.0.0")
        with_token = 'EMBEDPS_TOKEN="$(cat "$EMBEDPS_TOKEN_FILE")"'
        shards = json.loads(run(head, f"{with_token} python -c {shlex.quote(PUT_AND_LIST)}"))
        assert {node for node, _ in shards} == {hosts.ips["head"], hosts.ips["shard-0"]}
        assert sum(rows for _, rows in shards) == 20

        run(head, "psctl down")
        assert run(head, f"python -c {shlex.quote(LIST_ACTORS)}") == "2 []\n"
        assert [folder.name for folder in hosts.volume("shard-0").glob("shard-*")] == ["shard-1"]
