"""The Ray actors. Each keeps one gRPC server; rows never pass through Ray."""

import contextlib
import faulthandler
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import ray

from embedps._core.errors import Error
from embedps_server.config import Durability, Listener, ShardConfig
from embedps_server.launch import logs, run_marker
from embedps_server.launch.posts import Post, plain_name, read_post
from embedps_server.launch.ray_node import SCRATCH_VARIABLE, STOP_FILE
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import note_cluster, refuse_outdated, unmark
from embedps_server.launch.warm_up import load_kernels
from embedps_server.machine.memory import inherit_oom_score

if TYPE_CHECKING:
    from embedps_server.shard.server import ShardServer

log = logging.getLogger("embedps")

_RETRY_S = 1.0


class Server(Protocol):
    def metrics(self) -> Iterator[Any]: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class ActorState:
    pid: int
    # Whether the first attempt to serve is over.
    tried: bool
    serving: bool
    problem: Error | None
    durability: Durability


class ServerActor:
    """Starts a server and stops it. The constructor never raises: Ray would not restart the actor."""

    def __init__(self, name: str, cluster: ClusterSettings, node: NodeSettings) -> None:
        self._name, self._cluster, self._node = name, cluster, node
        # Of its log and its metrics, which the replicas of one epoch hand on to those of the next.
        self._source = plain_name(name)
        # Only a node that embedps started has one.
        self._scratch = Path(scratch) if (scratch := os.environ.get(SCRATCH_VARIABLE)) else None
        # The next run reads the marker in the logs. The node waits on the other, which a full disk spares.
        self._marker_folders = list(filter(None, (self._node.logs, self._scratch)))
        self._node_id = ray.get_runtime_context().get_node_id()
        # Guards the two below, and is held while the server starts or stops.
        self._lock = threading.Lock()
        self._server: Server | None = None
        self._stopped = False
        self._tried = False
        self._problem: Error | None = None
        self._began = time.monotonic()
        threading.Thread(target=self._keep, name="embedps-actor", daemon=True).start()

    def _create(self) -> Server | None:
        """None if it is too early."""
        raise NotImplementedError

    def _tend(self) -> None:
        """Called ten times a second while it serves."""

    def _before_stopping(self) -> None:
        """For what runs beside the server."""

    def _listener(self, offset: int) -> Listener:
        cluster = self._cluster
        metrics_port = cluster.metrics_port + offset if cluster.metrics_port else None
        socket_port = cluster.socket_port + offset if cluster.socket_port else 0
        return Listener(self._node.host, cluster.port + offset, metrics_port, socket_port)

    def _keep(self) -> None:
        inherit_oom_score()
        while not self._stopped and not (self._scratch and (self._scratch / STOP_FILE).exists()):
            with self._lock:
                if self._server is None and not self._stopped:
                    self._try_to_start()
                if self._server and not self._stopped:
                    self._tend()
            time.sleep(_RETRY_S if self._problem else 0.1)
        self.stop()

    def _open_log(self) -> None:
        logs.log_to(self._node.logs, self._source)
        with contextlib.suppress(OSError):
            logs.make_folder(self._node.logs)
            faulthandler.enable(logs.stderr_file(self._node.logs, self._source).open("a"))
        if last := run_marker.read(self._node.logs, self._name):
            log.warning("%s restarted: %s", self._name, run_marker.why_it_ended(last, self._node_id))
        self._mark()

    def _mark(self, ended_because: str = "") -> None:
        for folder in self._marker_folders:
            run_marker.write(folder, self._name, run_marker.Run(os.getpid(), self._node_id, ended_because))

    def _try_to_start(self) -> None:
        try:
            if not self._tried:
                self._open_log()
                load_kernels()
            self._server = self._create()
        except Exception as error:
            kind = type(error) if isinstance(error, Error) else Error
            problem = kind(f"{self._name} cannot start: {error}")
            if str(problem) != str(self._problem):
                log.error("%s", problem, exc_info=not isinstance(error, Error))
            self._problem = problem
        else:
            self._problem = None
            if self._server:
                seconds = time.monotonic() - self._began
                log.info("%s is up as process %d, after %.1f s", self._name, os.getpid(), seconds)
        self._tried = True

    def ping(self) -> int:
        return os.getpid()

    def state(self) -> ActorState:
        tried, serving = self._tried, self._server is not None and not self._stopped
        return ActorState(os.getpid(), tried, serving, self._problem, self._cluster.durability)

    def stop(self) -> None:
        """Stop serving, cleanly. The process stays, or Ray would restart it."""
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            try:
                self._before_stopping()
                if self._server:
                    self._server.stop()
                    log.info("%s stopped cleanly", self._name)
            except Exception:
                log.exception("%s did not stop cleanly", self._name)
            for folder in self._marker_folders:
                run_marker.remove(folder, self._name)

    def restart(self, cleanly: bool) -> None:
        if cleanly:
            self.stop()
        self._exit("an operator asked for it")

    def _exit(self, because: str) -> NoReturn:
        """Ray starts another."""
        self._mark(because)
        os._exit(0)

    def read_log(self, lines: int, offset: int | None) -> tuple[str, int]:
        return logs.read_if_any(self._node.logs, self._source, lines, offset)

    def metrics(self) -> list[Any]:
        from embedps_server.rpc.metrics import process_metrics

        return [*self._server.metrics(), *process_metrics(self._source)] if self._server else []


class ShardActor(ServerActor):
    _shard: "ShardServer | None" = None

    def __init__(self, cluster: ClusterSettings, node: NodeSettings, post: Post) -> None:
        self._post, self._folder, self._noted_cluster = post, Path(node.data_dir, post.name), 0
        super().__init__(post.name, cluster, node)

    def _create(self) -> Server:
        from embedps_server.shard.server import ShardServer

        self._post = post = self._latest_post()
        cluster, folder = self._cluster, self._folder
        if post.heals:
            unmark(folder)
        else:
            refuse_outdated(folder)
        config = ShardConfig(
            index=post.seat % post.shards,
            shards=post.shards,
            listener=self._listener(post.offset),
            folder=folder,
            checkpoint_dir=cluster.checkpoint_dir,
            durability=cluster.durability,
            security=self._node.security(cluster),
            memory_budget=self._node.memory_budget,
            neighbours=post.neighbours,
            node=self._node.advertise,
            replica=post.seat // post.shards,
            replicas=post.replicas,
            epoch=post.epoch,
        )
        self._shard = ShardServer(config)
        return self._shard

    def _latest_post(self) -> Post:
        """Ray restarts an actor with the arguments that it first had."""
        return (self._scratch and read_post(self._scratch, self._name)) or self._post

    def _tend(self) -> None:
        assert self._shard is not None
        if (post := self._latest_post()).neighbours != self._post.neighbours:
            self._shard.share_with(post.neighbours)
        self._post = post
        if (cluster := self._shard.cluster_id()) not in (0, self._noted_cluster):
            with contextlib.suppress(OSError):
                note_cluster(self._folder, cluster)
                self._noted_cluster = cluster
