"""Handing primaries over before a stop, and when psctl restart does not begin."""

import socket

from embedps.v1.coordinator_pb2 import Cluster
from embedps_server.launch.handover import hand_over, successors
from embedps_server.launch.settings import NodeSettings
from tests.replication.groups import ask, roles, settled
from tests.support.cli import psctl_at
from tests.support.scaling import Scaling
from tests.support.servers import Servers
from tests.support.sums import sums_table
from tests.support.waiting import wait_until


def test_primaries_go_to_the_nodes_that_lead_the_fewest():
    def shard(**nodes):
        return Cluster.Shard(replicas=[Cluster.Replica(node=node, role=role) for node, role in nodes.items()])

    leaving = shard(a="primary", b="backup", c="backup")
    shards = [leaving, leaving, leaving, shard(b="primary", a="backup"), shard(a="primary", c="catching up")]
    assert successors(Cluster(shards=shards), lambda replica: replica.node == "a") == {0: 2, 1: 1, 2: 2}


def test_a_handover_passes_a_silent_coordinator_by_and_ends_without_any(servers, client):
    sums_table(client)
    primary = settled(client)
    replica = client.status().shards[0].replicas[primary]
    node = NodeSettings(replica.folder, advertise=replica.node)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        hand_over(node, [address])
        assert roles(client)[primary] == "primary"
        hand_over(node, [address, servers.address])
    assert roles(client).index("primary") == 1 - primary


def test_psctl_restart_does_not_begin_where_it_would_lose_rows_or_service(servers, client):
    sums_table(client)
    settled(client)
    with servers._lock:  # No new shard starts.
        scaling = Scaling(servers, shards=2)
        wait_until(lambda: scaling.ask().HasField("scaling"))
        assert "being scaled" in psctl_at(servers.address)("restart", expect=3).stderr
        ask(servers.address, "CancelScaling")
        wait_until(lambda: not ask(servers.address, "GetCluster").HasField("scaling"))
    servers.stop_shard(1 - settled(client))
    wait_until(lambda: not client.status().healthy)
    assert "nothing was restarted" in psctl_at(servers.address)("restart", expect=3).stderr
    with Servers(shards=1, durability="none") as volatile:
        assert "lose all rows" in psctl_at(volatile.address)("restart", expect=2).stderr
