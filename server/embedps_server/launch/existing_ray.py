"""A cluster on a Ray that someone else runs. Call `keep_ray_quiet` before this module is imported."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from embedps._core.errors import AlreadyExists, InvalidArgument, NotFound, Unauthenticated, Unavailable
from embedps_server.config import FIRST_EPOCH
from embedps_server.launch import named_actors
from embedps_server.launch.deployment import deploy_on_ray
from embedps_server.launch.events import Announcer
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import shard_folders
from embedps_server.launch.site_map import EpochPlaces, Place, SiteMap
from embedps_server.launch.site_map_file import recall_site_map
from embedps_server.launch.sites import Site, assign_sites
from embedps_server.launch.warm_up import load_kernels
from embedps_server.lineup import Formation
from embedps_server.machine import addresses


def connect(ray_address: str, port: int) -> None:
    """To the namespace of the cluster whose coordinator has this port."""
    if ray_address != "auto" and not addresses.accepts_connections(ray_address):
        raise Unavailable(f"no Ray cluster answers at {ray_address}")
    try:
        ray.init(ray_address, namespace=f"embedps-{port}", log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError:
        advice = "set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to its token"
        raise Unauthenticated(f"the Ray cluster at {ray_address} refuses us; {advice}") from None
    except ConnectionError as error:
        raise Unavailable(f"{error}. psctl must run on one of its nodes") from None


def _actor_names() -> list[str]:
    return [str(name) for name in ray.util.list_named_actors()]


def _may_lose_rows(names: list[str]) -> bool:
    # The actors of 0.1.0 cannot be asked.
    if not all(hasattr(actor, "state") for actor in map(named_actors.find, names) if actor):
        return True
    return any(state.durability == "none" for state in named_actors.ask_all(names, "state").values())


def remove_actors(seconds: float | None = None) -> list[str]:
    """Returns the names of those that did not stop cleanly."""
    return named_actors.remove(_actor_names(), seconds)


def stop_cluster(confirm: Callable[[str], None], seconds: float) -> list[str]:
    """`remove_actors`, for an operator. It needs no coordinator."""
    names = _actor_names()
    if not names:
        raise NotFound("this Ray cluster runs no embedps on that port")
    if _may_lose_rows(names):
        confirm('with durability "none", stopping the cluster loses all but its checkpoints')
    return remove_actors(seconds)


def make_way(cluster: ClusterSettings, node: NodeSettings, say: Announcer) -> list[Site]:
    """Choose the shards' sites, and then clear away a cluster whose coordinator is lost."""
    ips = {ray_node["NodeManagerAddress"] for ray_node in ray.nodes() if ray_node["Alive"]}
    if not addresses.is_wildcard(node.host) and ips != {addresses.resolve(node.host)}:
        raise InvalidArgument(
            f"Ray's nodes are at {', '.join(sorted(ips))}, not {node.host}: use --host 0.0.0.0"
        )
    if names := _actor_names():
        _check_replaceable(names, cluster, node)
    sites = _choose_sites(cluster, node)
    if names:
        say.progress(f"{_lost(cluster)}: stopping its shards, to start them again")
        remove_actors()
    return sites


def _lost(cluster: ClusterSettings) -> str:
    return f"this Ray cluster runs embedps on port {cluster.port}, but its coordinator is lost"


def _check_replaceable(names: list[str], cluster: ClusterSettings, node: NodeSettings) -> None:
    if named_actors.ask_all([COORDINATOR], "ping"):
        raise AlreadyExists(f"this Ray cluster already runs embedps on port {cluster.port}")
    lost, down = _lost(cluster), "psctl down --ray-address"
    if not any(Path(node.data_dir, COORDINATOR).glob("*")):
        advice = f"Copy its data folder to {node.data_dir} to go on, or stop the shards with {down}"
        raise AlreadyExists(f"{lost}, and the catalog is not on this node. {advice}")
    if _may_lose_rows(names):
        raise AlreadyExists(
            f'{lost}. With durability "none", starting again loses the rows: first run {down}'
        )


def _report(data_dir: str) -> tuple[Site, list[int]]:
    """Runs on each node, as a Ray task."""
    load_kernels()
    ip = ray.util.get_node_ip_address()
    return Site(ip, f"node:{ip}", on_loopback=False), shard_folders(data_dir)


def _survey(data_dir: str, least: int) -> dict[Site, list[int]]:
    """Which shards' folders each node has, once at least so many nodes have said."""
    ask = ray.remote(num_cpus=0, max_retries=0)(_report)
    asked = set()
    pending: dict[Any, str] = {}
    folders: dict[Site, list[int]] = {}
    while True:
        for node in ray.nodes():
            if node["Alive"] and node["NodeID"] not in asked:
                asked.add(node["NodeID"])
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                pending[ask.options(scheduling_strategy=there).remote(data_dir)] = node["NodeManagerAddress"]
        for answer in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0] if pending else ():
            ip = pending.pop(answer)
            try:
                site, held = ray.get(answer)
            except RayTaskError as error:
                cause = str(error.cause).strip().splitlines()[-1]
                raise InvalidArgument(
                    f"the node {ip} cannot run embedps; is it installed there? {cause}"
                ) from None
            except RayError:
                continue  # The node died meanwhile. If it comes back, it has a new id.
            folders[site] = held
        if len(folders) >= least and not pending:
            return folders
        time.sleep(0.1)


def _choose_sites(cluster: ClusterSettings, node: NodeSettings) -> list[Site]:
    stored = recall_site_map(node.data_dir)
    before = stored.present.sites if stored else []
    placed = assign_sites(cluster.shards, _survey(node.data_dir, cluster.nodes), before)
    if missing := set(range(cluster.shards)) - set(placed):
        index = min(missing)
        raise Unavailable(
            f"shard {index} has its folder on {before[index].host}, which is not in this Ray cluster"
        )
    return [placed[index] for index in range(cluster.shards)]


def deploy(cluster: ClusterSettings, node: NodeSettings, sites: list[Site], say: Announcer) -> str:
    """Returns the coordinator's host."""
    ip = str(ray.util.get_node_ip_address())
    places = tuple(Place(site, offset) for offset, site in enumerate(sites, 1))
    site_map = SiteMap(EpochPlaces(Formation(FIRST_EPOCH, cluster.shards, 1), places))
    deploy_on_ray(cluster, node, site_map, f"node:{ip}", say)
    return ip
