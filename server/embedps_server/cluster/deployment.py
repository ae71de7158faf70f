"""Create a cluster's actors on the Ray cluster that this process is connected to, and end them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from . import placement
from .actors import Coordinator, Layout, Shard, settings_here
from .errors import ClusterError, invalid
from .placement import Site
from .ray_node import PLAN_VARIABLE, pin_of
from .settings import COORDINATOR, ClusterSettings, NodeSettings, shard_name
from .warm_up import load_kernels

# How long an actor may take over a call that does no work, before it counts as gone.
ANSWER_S = 5.0
# How long a head that knows where its shards are waits to see whether they have moved.
_ROLL_CALL_S = 20.0
_SHARE_OF_PIN = 0.0001


@dataclass(frozen=True)
class _Report:
    site: Site
    folders: list[int]
    tls: bool


def _site_of(node: NodeSettings) -> Site:
    return Site(node.advertise, pin_of(node), node.on_loopback)


def _report(defaults: NodeSettings) -> _Report:
    """Runs on each node, as a Ray task."""
    node = settings_here(defaults)
    if PLAN_VARIABLE in os.environ:
        site = _site_of(node)
    else:
        ip = ray.util.get_node_ip_address()
        site = Site(ip, f"node:{ip}", on_loopback=False)
        load_kernels()
    return _Report(site, placement.shard_folders(node.data_dir), node.cert_file is not None)


def _survey(defaults: NodeSettings, skip: str | None, enough: Callable[[int, int], bool]) -> list[_Report]:
    """Ask the nodes, but for `skip`, what they hold until `enough(answered, pending)`."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ask = ray.remote(num_cpus=0, max_retries=0)(_report)
    asked = {skip}
    pending: dict[Any, str] = {}
    reports: dict[str, _Report] = {}
    while True:
        for node in ray.nodes():
            if node["Alive"] and node["NodeID"] not in asked:
                asked.add(node["NodeID"])
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                pending[ask.options(scheduling_strategy=there).remote(defaults)] = node["NodeManagerAddress"]
        for answer in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0] if pending else ():
            ip = pending.pop(answer)
            try:
                report = ray.get(answer)
            except ray.exceptions.RayTaskError as error:
                cause = str(error.cause).strip().splitlines()[-1]
                raise invalid(f"the node {ip} cannot run embedps; is it installed there? {cause}") from None
            except RayError:
                continue  # The node died meanwhile. If it comes back, it has a new id.
            if report.tls != (defaults.cert_file is not None):
                raise invalid(
                    f"TLS must be on for all nodes or none; {report.site.host} differs from the head"
                )
            reports[report.site.pin] = report
        if enough(len(reports), len(pending)):
            return list(reports.values())
        time.sleep(0.1)


def _choose_sites(cluster: ClusterSettings, node: NodeSettings, defaults: NodeSettings) -> list[Site]:
    before = placement.recall(node.data_dir)
    if cluster.ray_address:
        reports = _survey(defaults, None, lambda answered, pending: answered >= cluster.nodes and not pending)
    elif cluster.nodes:
        deadline = time.monotonic() + _ROLL_CALL_S if len(before) == cluster.shards else float("inf")
        head = ray.get_runtime_context().get_node_id()
        reports = _survey(defaults, head, lambda got, _: got >= cluster.nodes or time.monotonic() > deadline)
    else:
        held = placement.shard_folders(node.data_dir)
        if len({site.pin for site in before}) > 1 and not held:
            hosts = ", ".join(sorted({site.host for site in before}))
            raise invalid(f"this cluster's shards are on other nodes ({hosts}); start it with --nodes")
        return [_site_of(node)] * cluster.shards
    folders = {report.site: report.folders for report in reports}
    sites = placement.place(cluster.shards, folders, before)
    if cluster.ray_address:
        for index, site in enumerate(sites):
            if site not in folders:
                message = f"shard {index} has its folder on {site.host}, which is not in this Ray cluster"
                raise ClusterError("Unavailable", message)
    return sites


def _create(cls: type, name: str, pin: str, *arguments: object) -> Any:
    options = {"lifetime": "detached", "max_restarts": -1, "max_concurrency": 16, "num_cpus": 0}
    actor_class: Any = ray.remote(cls)
    return actor_class.options(name=name, resources={pin: _SHARE_OF_PIN}, **options).remote(*arguments)


def deploy(cluster: ClusterSettings, node: NodeSettings) -> list[int]:
    """Start the actors and wait until they serve. Returns the shards that wait for their node."""
    defaults = node if cluster.ray_address else replace(node, token=None)
    sites = _choose_sites(cluster, node, defaults)
    layout = Layout(cluster, tuple(sites), defaults)
    own_pin = f"node:{ray.util.get_node_ip_address()}" if cluster.ray_address else pin_of(node)
    names = [shard_name(index) for index in range(cluster.shards)]
    actors = [_create(Shard, name, sites[index].pin, index, layout) for index, name in enumerate(names)]
    actors.append(_create(Coordinator, COORDINATOR, own_pin, layout))
    pins = [*(site.pin for site in sites), own_pin]
    absent = []
    for index, (actor, pin) in enumerate(zip(actors, pins, strict=True)):
        answer = actor.started.options(max_task_retries=3).remote()
        while pin in ray.cluster_resources():
            if ray.wait([answer], timeout=0.25)[0]:
                if problem := ray.get(answer)[1]:
                    raise problem
                break
        else:
            absent.append(index)
    placement.remember(node.data_dir, sites)
    return absent


def find(name: str) -> Any | None:
    """The actor of this name in this cluster's namespace, running or restarting."""
    with contextlib.suppress(ValueError):
        return ray.get_actor(name)
    return None


def answering(actors: Sequence[Any]) -> list[Any]:
    pings = {actor.ping.remote(): actor for actor in actors}
    alive = []
    for answer in ray.wait(list(pings), num_returns=len(pings), timeout=ANSWER_S)[0] if pings else ():
        with contextlib.suppress(RayError):
            ray.get(answer)
            alive.append(pings[answer])
    return alive


def remove(names: Iterable[str]) -> list[str]:
    """End actors for good, cleanly if they answer. Returns the names of those that did not."""
    actors = {name: actor for name in names if (actor := find(name))}
    alive = answering(list(actors.values()))
    stops = {name: actor.stop.remote() for name, actor in actors.items() if actor in alive}
    killed = [name for name in actors if name not in stops]
    for name, stop in stops.items():
        try:
            ray.get(stop)
        except RayError:
            killed.append(name)
    for actor in actors.values():
        ray.kill(actor)
    return killed
