"""Create a head's actors on the Ray that this process is connected to, and wait until they serve."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray

from embedps._core.errors import InvalidArgument
from embedps_server.launch import named_actors
from embedps_server.launch.actors import ActorState, ShardActor
from embedps_server.launch.coordinator_actors import CoordinatorOfActors, CoordinatorOfNodes
from embedps_server.launch.events import Announcer
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import shard_folders
from embedps_server.launch.sites import (
    Site,
    recall_sites,
    remember_sites,
    shard_addresses,
    waiting_for_its_node,
)
from embedps_server.machine.addresses import join_address

# How long a head waits for shards that cannot start, before it says that it serves without them.
_PATIENCE_S = 20.0
_POLL_S = 0.05
_RETRY_S = 1.0


def deploy_here(cluster: ClusterSettings, node: NodeSettings, say: Announcer) -> None:
    before = recall_sites(node.data_dir)
    if len({site.identity for site in before}) > 1 and not shard_folders(node.data_dir):
        hosts = ", ".join(sorted({site.host for site in before}))
        raise InvalidArgument(f"this cluster's shards are on other nodes ({hosts}); start it with --nodes")
    deploy_on_sites(cluster, node, [Site(node.advertise, "head", node.on_loopback)] * cluster.seats, say)
    if cluster.catalog and not _within_patience("knows_who_is_in_charge"):
        say.warn(_waiting_for_etcd(cluster))
    elif cluster.replicas > 1:
        _wait_until_in_step(say)


def deploy_on_sites(
    cluster: ClusterSettings,
    node: NodeSettings,
    sites: Sequence[Site],
    say: Announcer,
    head: str | None = None,
) -> None:
    """On a Ray of several nodes, `head` and the sites' identities are the resources that tell them apart."""
    pins = {cluster.name_of(seat): site.identity if head else None for seat, site in enumerate(sites)}
    for seat, (site, (name, pin)) in enumerate(zip(sites, pins.items(), strict=True)):
        there, neighbours = replace(node, advertise=site.host), sum(each.host == site.host for each in sites)
        named_actors.create(ShardActor, name, cluster, there, seat, neighbours, on=pin)
    addresses = shard_addresses(sites, cluster)
    named_actors.create(CoordinatorOfActors, COORDINATOR, cluster, node, addresses, on=head)
    for name, pin in {**pins, COORDINATOR: head}.items():
        while not _has_got(name, lambda state: state.serving):
            if pin and pin not in ray.cluster_resources():
                say.warn(waiting_for_its_node(name))
                break
    try:
        remember_sites(node.data_dir, sites, cluster.shards)
    except OSError as error:
        say.warn(f"cannot note where the shards run: {error}")
        threading.Thread(
            target=_remember_when_there_is_room, args=(node.data_dir, sites, cluster.shards), daemon=True
        ).start()


def deploy_for_nodes(cluster: ClusterSettings, node: NodeSettings, join_token: str, say: Announcer) -> None:
    named_actors.create(CoordinatorOfNodes, COORDINATOR, cluster, node, join_token, True)
    while not _has_got(COORDINATOR, lambda state: state.tried):
        pass
    if cluster.catalog and not _within_patience("knows_who_is_in_charge"):
        say.warn(_waiting_for_etcd(cluster))
    where = join_address(node.advertise, cluster.join_port)
    say.progress(f"waiting for nodes ({cluster.nodes}): on each, run psctl join {where}", listening=True)
    while not _has_got(COORDINATOR, lambda state: state.serving) or _ask("obstacles") is None:
        time.sleep(_POLL_S)
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        obstacles = _ask("obstacles")
        if obstacles == {} or (obstacles and all(obstacles.values()) and time.monotonic() > deadline):
            break
        time.sleep(_POLL_S)
    for obstacle in dict.fromkeys(obstacles.values()):
        say.warn(obstacle)
    if cluster.replicas > 1 and not obstacles:
        _wait_until_in_step(say)


def _ask(method: str) -> Any:
    return named_actors.ask_all([COORDINATOR], method).get(COORDINATOR)


def _within_patience(question: str) -> bool:
    """Whether the coordinator comes to answer yes."""
    deadline = time.monotonic() + _PATIENCE_S
    while not (_has_got(COORDINATOR, lambda state: state.serving) and _ask(question)):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True


def _wait_until_in_step(say: Announcer) -> None:
    # What an operator has to mend, with psctl shard promote or psctl catalog rebuild, needs a coordinator.
    if not _within_patience("is_reported_in_step"):
        say.warn("not every replica is in step yet; psctl status says why")


def _waiting_for_etcd(cluster: ClusterSettings) -> str:
    return (
        f"waiting for the catalog at {cluster.catalog}: etcd does not answer, refuses this node, "
        "or another cluster has that name; see the coordinator's log"
    )


def _has_got(name: str, far_enough: Callable[[ActorState], bool]) -> bool:
    """Raises what keeps the actor from serving, and takes a moment before it says no."""
    state = named_actors.ask_all([name], "state", _RETRY_S).get(name)
    if state and state.problem:
        raise state.problem
    if state and far_enough(state):
        return True
    time.sleep(_POLL_S)
    return False


def _remember_when_there_is_room(data_dir: str, sites: Sequence[Site], shards: int) -> None:
    while True:
        time.sleep(_RETRY_S)
        with contextlib.suppress(OSError):
            return remember_sites(data_dir, sites, shards)
