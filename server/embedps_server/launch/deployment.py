"""Create a head's actors on the Ray that this process is connected to, and wait until they serve."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from embedps_server.launch import named_actors
from embedps_server.launch.actors import ActorState, ShardActor
from embedps_server.launch.coordinator_actors import CoordinatorOfActors, CoordinatorOfNodes
from embedps_server.launch.events import Announcer
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.launch.site_map import SiteMap
from embedps_server.launch.site_map_file import SiteMapFile
from embedps_server.launch.sites import waiting_for_its_node
from embedps_server.machine.addresses import join_address

# How long a head waits for shards that cannot start, before it says that it serves without them.
_PATIENCE_S = 20.0
_POLL_S = 0.05
_ANSWER_S = 1.0


def deploy_here(cluster: ClusterSettings, node: NodeSettings, site_map: SiteMap, say: Announcer) -> None:
    # The coordinator tries again.
    if failure := SiteMapFile(node.data_dir).remember(site_map, has_catalog=False):
        say.warn(failure)
    _create_actors(cluster, node, site_map)
    if cluster.catalog and not _within_patience("knows_who_is_in_charge"):
        say.warn(_waiting_for_etcd(cluster))
        return
    # The catalog may have got further than the site map, and then the coordinator ends some of them.
    while not (_has_got(COORDINATOR, lambda state: state.serving) and (site_map := _ask("site_map"))):
        time.sleep(_POLL_S)
    while not all(_has_got(name, lambda state: state.serving) for name in site_map.present.names()):
        site_map = _ask("site_map") or site_map
    if site_map.heals:
        _wait_until_in_step(say)


def deploy_on_ray(
    cluster: ClusterSettings, node: NodeSettings, site_map: SiteMap, head: str, say: Announcer
) -> None:
    """`head` and the sites' identities are the resources that tell Ray's nodes apart."""
    _create_actors(cluster, node, site_map, head)
    pins = {post.name: site.identity for site, post in site_map.posts()}
    for name, pin in {**pins, COORDINATOR: head}.items():
        while not _has_got(name, lambda state: state.serving):
            if pin not in ray.cluster_resources():
                say.warn(waiting_for_its_node(name))
                break
    if failure := SiteMapFile(node.data_dir).remember(site_map):
        say.warn(failure)


def _create_actors(
    cluster: ClusterSettings, node: NodeSettings, site_map: SiteMap, head: str | None = None
) -> None:
    for site, post in site_map.posts():
        there = replace(node, advertise=site.host)
        named_actors.create(ShardActor, post.name, cluster, there, post, on=head and site.identity)
    named_actors.create(CoordinatorOfActors, COORDINATOR, cluster, node, site_map, on=head)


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
    if not obstacles and (cluster.replicas > 1 or ((site_map := _ask("site_map")) and site_map.heals)):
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
    state = named_actors.ask_all([name], "state", _ANSWER_S).get(name)
    if state and state.problem:
        raise state.problem
    if state and far_enough(state):
        return True
    time.sleep(_POLL_S)
    return False
