"""The process that runs one node: a head, a node that joins one, or a deployment onto someone's Ray.

Ray reads its settings when it is imported, so the modules that use it are imported late.
"""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from embedps._core.errors import Unavailable
from embedps_server.launch import logs
from embedps_server.launch.one_machine import first_site_map, present_names
from embedps_server.launch.ray_node import STOP_FILE, keep_ray_quiet
from embedps_server.launch.running_node import RunningNode
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, LaunchSettings
from embedps_server.launch.site_map_file import present_size
from embedps_server.lineup import describe_size
from embedps_server.machine import addresses
from embedps_server.machine.memory import memory_warning

_FULL_DISK_BYTES = 1 << 20


def _check_ports(running: RunningNode, cluster: ClusterSettings, offsets: Iterable[int] = ()) -> None:
    own = filter(None, (cluster.port, cluster.metrics_port, cluster.join_port))
    addresses.check_free(running.launch.node.host, chain(own, *map(cluster.ports_at, sorted(offsets))))


def _announce(running: RunningNode, cluster: ClusterSettings, address: str) -> None:
    size = describe_size(*present_size(running.launch.node.data_dir, cluster))
    running.say.ready(f"serving at {addresses.join_address(address, cluster.port)} with {size}")


def _run_head(running: RunningNode, cluster: ClusterSettings) -> None:
    node = running.launch.node
    site_map = None if cluster.nodes else first_site_map(cluster, node)
    _check_ports(running, cluster, site_map.offsets() if site_map else ())
    if site_map:
        _warn_of_memory(running, site_map.present.formation.seats)
    running.start_own_ray()
    from embedps_server.launch.deployment import deploy_for_nodes, deploy_here

    def names() -> list[str]:
        return [COORDINATOR, *(present_names(node.data_dir, site_map) if site_map else ())]

    # With etcd the coordinator listens at once, before it has anything to serve.
    running.show_on_pages(lambda: None if cluster.catalog else names())
    running.watch_ray()
    if site_map:
        deploy_here(cluster, node, site_map, running.say)
    else:
        deploy_for_nodes(cluster, node, running.launch.join_token, running.say)
    running.show_on_pages(names)
    _announce(running, cluster, node.advertise)
    threading.Event().wait()


def _run_joined(running: RunningNode, heads: list[str]) -> None:
    node, head = running.launch.node, ",".join(heads)
    _warn_of_memory(running, 1)
    running.start_own_ray()
    from embedps_server.launch.handover import hand_over
    from embedps_server.launch.nodes.attendance import REPORT_SECONDS
    from embedps_server.launch.nodes.member import Member

    member = Member(running.launch, running.say.warn, (running.scratch / STOP_FILE).touch)
    running.hand_over = lambda: hand_over(node, member.coordinators())
    running.show_on_pages(member.actor_names)
    running.watch_ray()
    said = ""
    while error := member.report():
        news = f"waiting for the head at {head}" if isinstance(error, Unavailable) else f"waiting: {error}"
        if news != said:
            running.say.progress(said := news)
        time.sleep(REPORT_SECONDS)
    running.say.ready(f"joined {head} as {node.advertise}")
    while True:
        time.sleep(REPORT_SECONDS)
        member.report()


def _deploy_onto(running: RunningNode, cluster: ClusterSettings, ray_address: str) -> None:
    node = running.launch.node
    keep_ray_quiet()
    running.start_warm_up()
    import ray

    from embedps_server.launch import existing_ray

    with contextlib.chdir(running.scratch):
        existing_ray.connect(ray_address, cluster.port)
    # A cluster that runs is stopped only for one that can start.
    running.finish_warm_up()
    sites = existing_ray.make_way(cluster, node, running.say)
    _check_ports(running, cluster)
    running.undo_deployment = existing_ray.remove_actors
    host = existing_ray.deploy(cluster, node, sites, running.say)
    running.undo_deployment = lambda: None
    _announce(running, cluster, host)
    ray.shutdown()


def _warn_of_memory(running: RunningNode, replicas: int) -> None:
    """Each shard logs this too, but nobody watches the logs of a detached node."""
    budget = None if running.launch.owner else running.launch.node.memory_budget
    if budget and (warning := memory_warning(budget, replicas)):
        running.say.warn(warning)


def _run(running: RunningNode) -> None:
    launch = running.launch
    if shutil.disk_usage(launch.node.data_dir).free < _FULL_DISK_BYTES:
        running.say.warn(
            f"the disk of {launch.node.data_dir} is full: training waits for room, and logs are lost"
        )
    if launch.cluster is None:
        _run_joined(running, launch.heads)
    elif launch.cluster.ray_address:
        _deploy_onto(running, launch.cluster, launch.cluster.ray_address)
    else:
        _run_head(running, launch.cluster)


def main() -> None:
    launch = LaunchSettings.from_json(sys.stdin.readline())
    logs.log_to(launch.node.logs, logs.NODE)
    running = RunningNode(launch, Path(sys.argv[1]), int(sys.argv[2]))

    def stop_with_stdin() -> None:
        # The keeper closes it, or dies. A signal would have to wait for Ray's calls, or break them.
        while os.read(0, 1):
            pass
        running.leave()

    threading.Thread(target=stop_with_stdin, daemon=True).start()
    try:
        _run(running)
    except Exception as error:
        running.finish(error)
    running.finish()


if __name__ == "__main__":
    main()
