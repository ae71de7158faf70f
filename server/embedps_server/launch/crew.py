"""The replicas' actors on a node's own Ray, as they come and go."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from pathlib import Path

import ray

from embedps_server.launch import named_actors, run_marker
from embedps_server.launch.actors import ShardActor
from embedps_server.launch.posts import Post, write_post
from embedps_server.launch.ray_node import SCRATCH_VARIABLE
from embedps_server.launch.settings import ClusterSettings, NodeSettings

log = logging.getLogger("embedps")


class Crew:
    """Any thread may read `posts`, which is replaced and never edited. One at a time may call the rest."""

    def __init__(self, log_folder: Path, running: Iterable[Post] = ()) -> None:
        self._log_folder, self._scratch = log_folder, Path(os.environ[SCRATCH_VARIABLE])
        # By name.
        self.posts = {post.name: post for post in running}

    def stop_all(self) -> list[str]:
        """Cleanly. Returns the names of those that did not."""
        names, self.posts = list(self.posts), {}
        return named_actors.remove(names)

    def keep_only(self, posts: Sequence[Post]) -> None:
        wanted = {post.name: post for post in posts}
        running, self.posts = self.posts, {n: post for n, post in self.posts.items() if wanted.get(n) == post}
        self.kill([name for name in running if name not in wanted])
        named_actors.remove(name for name in running if name in wanted and name not in self.posts)

    def kill(self, names: Sequence[str]) -> None:
        """With no last snapshot, since their folders go too."""
        if names:
            log.info("ending %s, which this node no longer has to run", ", ".join(names))
        for name in names:
            if actor := named_actors.find(name):
                ray.kill(actor)
        named_actors.wait_until_gone(names)
        for name in names:
            # Ray only asks a process to end, and a frozen one would keep its port.
            with contextlib.suppress(OSError):
                if (run := run_marker.read(self._scratch, name)) and os.getsid(run.pid) == os.getsid(0):
                    os.kill(run.pid, signal.SIGKILL)
            for folder in (self._scratch, self._log_folder):
                run_marker.remove(folder, name)

    def start(self, cluster: ClusterSettings, node: NodeSettings, posts: Sequence[Post]) -> None:
        """After `keep_only`."""
        for post in posts:
            running = self.posts.get(post.name)
            if running is None or astuple(running) != astuple(post):
                write_post(self._scratch, post)
            if running is None:
                named_actors.create(ShardActor, post.name, cluster, node, post)
            self.posts = {**self.posts, post.name: post}
