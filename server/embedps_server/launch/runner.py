"""The process that runs one node: a head, a node that joins one, or a deployment onto someone's Ray.

Ray reads its settings when it is imported, so the modules that use it are imported late.
"""

import contextlib
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from embedps._core.errors import Error, Unavailable
from embedps_server.launch import events, logs, run_marker
from embedps_server.launch.keeper import kill_session
from embedps_server.launch.launcher import spawn
from embedps_server.launch.one_machine import first_placement, present_names
from embedps_server.launch.placement import describe_size
from embedps_server.launch.placement_file import present_size
from embedps_server.launch.ray_node import STOP_FILE, RayNode, keep_ray_quiet, prepare_own_ray, ray_folder
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, LaunchSettings
from embedps_server.machine import addresses
from embedps_server.machine.memory import memory_warning

if TYPE_CHECKING:
    from embedps_server.launch.http_port import NodePages

log = logging.getLogger("embedps")

_POLL_S = 0.1
_WARM_UP_STDERR = "warm-up.stderr"
_FULL_DISK_BYTES = 1 << 20


class _Runner:
    def __init__(self, launch: LaunchSettings, scratch: Path, keeper: int) -> None:
        self._launch, self._scratch, self._keeper = launch, scratch, keeper
        self._finishing = threading.Lock()
        self._undo_deployment: Callable[[], object] = lambda: None
        self._hand_over: Callable[[], None] = lambda: None
        self._ray: RayNode | None = None
        self._pages: NodePages | None = None
        # Ray's processes inherit stdout, and must not write among the events.
        self._say = events.Announcer(os.dup(1))
        os.dup2(2, 1)

    def _start_warm_up(self) -> None:
        with (self._scratch / _WARM_UP_STDERR).open("w") as stderr:
            self._warm_up = spawn("warm_up", self._launch, stderr=stderr.fileno(), new_session=False)

    def _finish_warm_up(self) -> None:
        for event in events.read(self._warm_up.stdout or ()):
            if "warning" in event:
                self._say.warn(event["warning"])
            else:
                self._say.progress(event["progress"])
        if self._warm_up.wait():
            last_lines = (self._scratch / _WARM_UP_STDERR).read_text(errors="replace").splitlines()[-8:]
            raise Error("the kernels did not load:\n" + "\n".join(last_lines))

    def _start_own_ray(self) -> None:
        prepare_own_ray(self._scratch, self._keeper)
        self._start_warm_up()
        import ray

        from embedps_server.launch.http_port import NodePages, serve_pages

        if self._launch.http_port:
            self._pages = NodePages()
            serve_pages(self._launch.node.host, self._launch.http_port, self._pages)
        self._ray = RayNode(self._scratch)
        # Ray adds the working folder to every actor's import path.
        with contextlib.chdir(self._scratch):
            ray.init(
                self._ray.address,
                namespace="embedps",
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(ray_folder(self._scratch)),
            )
        self._finish_warm_up()

    def _show_on_pages(self, actor_names: Callable[[], list[str] | None]) -> None:
        if self._pages:
            self._pages.actor_names = actor_names

    def _check_ports(self, cluster: ClusterSettings, offsets: Iterable[int] = ()) -> None:
        own = filter(None, (cluster.port, cluster.metrics_port, cluster.join_port))
        addresses.check_free(self._launch.node.host, chain(own, *map(cluster.ports_at, sorted(offsets))))

    def _announce(self, cluster: ClusterSettings, address: str) -> None:
        size = describe_size(*present_size(self._launch.node.data_dir, cluster))
        self._say.ready(f"serving at {addresses.join_address(address, cluster.port)} with {size}")

    def head(self, cluster: ClusterSettings) -> None:
        node = self._launch.node
        placement = None if cluster.nodes else first_placement(cluster, node)
        self._check_ports(cluster, placement.offsets() if placement else ())
        if placement:
            self._warn_of_memory(placement.present.formation.seats)
        self._start_own_ray()
        from embedps_server.launch.deployment import deploy_for_nodes, deploy_here

        def names() -> list[str]:
            return [COORDINATOR, *(present_names(node.data_dir, placement) if placement else ())]

        # With etcd the coordinator listens at once, before it has anything to serve.
        self._show_on_pages(lambda: None if cluster.catalog else names())
        self._watch_ray()
        if placement:
            deploy_here(cluster, node, placement, self._say)
        else:
            deploy_for_nodes(cluster, node, self._launch.join_token, self._say)
        self._show_on_pages(names)
        self._announce(cluster, node.advertise)
        threading.Event().wait()

    def join(self, heads: list[str]) -> None:
        node, head = self._launch.node, ",".join(heads)
        self._warn_of_memory(1)
        self._start_own_ray()
        from embedps_server.launch.handover import hand_over
        from embedps_server.launch.nodes.attendance import REPORT_SECONDS
        from embedps_server.launch.nodes.member import Member

        member = Member(self._launch, self._say.warn, (self._scratch / STOP_FILE).touch)
        self._hand_over = lambda: hand_over(node, member.coordinators())
        self._show_on_pages(member.actor_names)
        self._watch_ray()
        said = ""
        while error := member.report():
            news = (
                f"waiting for the head at {head}" if isinstance(error, Unavailable) else f"waiting: {error}"
            )
            if news != said:
                self._say.progress(said := news)
            time.sleep(REPORT_SECONDS)
        self._say.ready(f"joined {head} as {node.advertise}")
        while True:
            time.sleep(REPORT_SECONDS)
            member.report()

    def deploy_onto(self, cluster: ClusterSettings, ray_address: str) -> None:
        node = self._launch.node
        keep_ray_quiet()
        self._start_warm_up()
        import ray

        from embedps_server.launch import existing_ray

        with contextlib.chdir(self._scratch):
            existing_ray.connect(ray_address, cluster.port)
        # A cluster that runs is stopped only for one that can start.
        self._finish_warm_up()
        sites = existing_ray.make_way(cluster, node, self._say)
        self._check_ports(cluster)
        self._undo_deployment = existing_ray.remove_actors
        host = existing_ray.deploy(cluster, node, sites, self._say)
        self._undo_deployment = lambda: None
        self._announce(cluster, host)
        ray.shutdown()

    def _watch_ray(self) -> None:
        """End the node when it is dismissed or its Ray dies, whatever it is waiting for then."""

        def watch(ray_node: RayNode) -> None:
            while not (self._scratch / STOP_FILE).exists():
                if death := ray_node.dead_process():
                    self.finish(Unavailable(death))
                time.sleep(_POLL_S)
            self.finish()

        threading.Thread(target=watch, args=(self._ray,), daemon=True).start()

    def _stop_servers(self) -> None:
        """Have this node's actors stop cleanly, and wait for those that can."""
        if self._ray is None:
            return
        self._show_on_pages(lambda: None)
        (self._scratch / STOP_FILE).touch()
        while any(_is_working(run.pid) for run in run_marker.all_in(self._scratch)):
            time.sleep(0.02)
        log.info("this node has stopped")

    def leave(self) -> NoReturn:
        """End this node, while the cluster may go on. Only a joined node has backups elsewhere."""
        try:
            self._hand_over()
        finally:
            self.finish()

    def finish(self, error: Exception | None = None) -> NoReturn:
        """End this node. Of two threads that call it, the first decides how."""
        self._finishing.acquire()
        try:
            if error:
                self._say.failure(error)
            self._undo_deployment()
            self._stop_servers()
        finally:
            kill_session(os.getpid())
            if os.getppid() != self._keeper:
                shutil.rmtree(self._scratch, ignore_errors=True)
            # Ray's exit handlers would wait for the processes just killed.
            os._exit(1 if error else 0)

    def _warn_of_memory(self, replicas: int) -> None:
        """Each shard logs this too, but nobody watches the logs of a detached node."""
        budget = None if self._launch.owner else self._launch.node.memory_budget
        if budget and (warning := memory_warning(budget, replicas)):
            self._say.warn(warning)

    def run(self) -> None:
        launch = self._launch
        if shutil.disk_usage(launch.node.data_dir).free < _FULL_DISK_BYTES:
            self._say.warn(
                f"the disk of {launch.node.data_dir} is full: training waits for room, and logs are lost"
            )
        if launch.cluster is None:
            self.join(launch.heads)
        elif launch.cluster.ray_address:
            self.deploy_onto(launch.cluster, launch.cluster.ray_address)
        else:
            self.head(launch.cluster)


def _is_working(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    return False


def main() -> None:
    launch = LaunchSettings.from_json(sys.stdin.readline())
    logs.log_to(launch.node.logs, logs.NODE)
    runner = _Runner(launch, Path(sys.argv[1]), int(sys.argv[2]))

    def stop_with_stdin() -> None:
        # The keeper closes it, or dies. A signal would have to wait for Ray's calls, or break them.
        while os.read(0, 1):
            pass
        runner.leave()

    threading.Thread(target=stop_with_stdin, daemon=True).start()
    try:
        runner.run()
    except Exception as error:
        runner.finish(error)
    runner.finish()


if __name__ == "__main__":
    main()
