"""What every node has while it runs, whatever its role: its Ray, its pages, and the way that it ends.

Ray reads its settings when it is imported, so the modules that use it are imported late.
"""

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from embedps._core.errors import Error, Unavailable
from embedps_server.launch import events, run_marker
from embedps_server.launch.keeper import kill_session
from embedps_server.launch.launcher import spawn
from embedps_server.launch.ray_node import STOP_FILE, RayNode, prepare_own_ray, ray_folder
from embedps_server.launch.settings import LaunchSettings

if TYPE_CHECKING:
    from embedps_server.launch.http_port import NodePages

log = logging.getLogger("embedps")

_POLL_S = 0.1
_WARM_UP_STDERR = "warm-up.stderr"


class RunningNode:
    def __init__(self, launch: LaunchSettings, scratch: Path, keeper: int) -> None:
        self.launch, self.scratch, self._keeper = launch, scratch, keeper
        self._finishing = threading.Lock()
        # The node's role sets these two. `finish` calls the first, and `leave` the second.
        self.undo_deployment: Callable[[], object] = lambda: None
        self.hand_over: Callable[[], None] = lambda: None
        self._ray: RayNode | None = None
        self._pages: NodePages | None = None
        # Ray's processes inherit stdout, and must not write among the events.
        self.say = events.Announcer(os.dup(1))
        os.dup2(2, 1)

    def start_warm_up(self) -> None:
        with (self.scratch / _WARM_UP_STDERR).open("w") as stderr:
            self._warm_up = spawn("warm_up", self.launch, stderr=stderr.fileno(), new_session=False)

    def finish_warm_up(self) -> None:
        for event in events.read(self._warm_up.stdout or ()):
            if "warning" in event:
                self.say.warn(event["warning"])
            else:
                self.say.progress(event["progress"])
        if self._warm_up.wait():
            last_lines = (self.scratch / _WARM_UP_STDERR).read_text(errors="replace").splitlines()[-8:]
            raise Error("the kernels did not load:\n" + "\n".join(last_lines))

    def start_own_ray(self) -> None:
        prepare_own_ray(self.scratch, self._keeper)
        self.start_warm_up()
        import ray

        from embedps_server.launch.http_port import NodePages, serve_pages

        if self.launch.http_port:
            self._pages = NodePages()
            serve_pages(self.launch.node.host, self.launch.http_port, self._pages)
        self._ray = RayNode(self.scratch)
        # Ray adds the working folder to every actor's import path.
        with contextlib.chdir(self.scratch):
            ray.init(
                self._ray.address,
                namespace="embedps",
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(ray_folder(self.scratch)),
            )
        self.finish_warm_up()

    def show_on_pages(self, actor_names: Callable[[], list[str] | None]) -> None:
        if self._pages:
            self._pages.actor_names = actor_names

    def watch_ray(self) -> None:
        """End the node when it is dismissed or its Ray dies, whatever it is waiting for then."""

        def watch(ray_node: RayNode) -> None:
            while not (self.scratch / STOP_FILE).exists():
                if death := ray_node.dead_process():
                    self.finish(Unavailable(death))
                time.sleep(_POLL_S)
            self.finish()

        threading.Thread(target=watch, args=(self._ray,), daemon=True).start()

    def _stop_servers(self) -> None:
        """Have this node's actors stop cleanly, and wait for those that can."""
        if self._ray is None:
            return
        self.show_on_pages(lambda: None)
        (self.scratch / STOP_FILE).touch()
        while any(_is_working(run.pid) for run in run_marker.all_in(self.scratch)):
            time.sleep(0.02)
        log.info("this node has stopped")

    def leave(self) -> NoReturn:
        """End this node, while the cluster may go on. Only a joined node has backups elsewhere."""
        try:
            self.hand_over()
        finally:
            self.finish()

    def finish(self, error: Exception | None = None) -> NoReturn:
        """End this node. Of two threads that call it, the first decides how."""
        self._finishing.acquire()
        try:
            if error:
                self.say.failure(error)
            self.undo_deployment()
            self._stop_servers()
        finally:
            kill_session(os.getpid())
            if os.getppid() != self._keeper:
                shutil.rmtree(self.scratch, ignore_errors=True)
            # Ray's exit handlers would wait for the processes just killed.
            os._exit(1 if error else 0)


def _is_working(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    return False
