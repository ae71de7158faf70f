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
from typing import Any, Protocol

import ray

from embedps._core.errors import Error
from embedps_server.config import Durability, Listener, ShardConfig
from embedps_server.launch import logs, run_marker
from embedps_server.launch.ray_node import SCRATCH_VARIABLE, STOP_FILE
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import refuse_outdated, unmark
from embedps_server.launch.warm_up import load_kernels
from embedps_server.machine.memory import inherit_oom_score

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
            time.sleep(_RETRY_S if self._problem else 0.1)
        self.stop()

    def _open_log(self) -> None:
        logs.log_to(self._node.logs, self._name)
        with contextlib.suppress(OSError):
            logs.make_folder(self._node.logs)
            faulthandler.enable(logs.stderr_file(self._node.logs, self._name).open("a"))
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
        self._mark("an operator asked for it")
        os._exit(0)

    def read_log(self, lines: int, offset: int | None) -> tuple[str, int]:
        return logs.read_if_any(self._node.logs, self._name, lines, offset)

    def metrics(self) -> list[Any]:
        from embedps_server.rpc.metrics import process_metrics

        return [*self._server.metrics(), *process_metrics(self._name)] if self._server else []


class ShardActor(ServerActor):
    def __init__(self, cluster: ClusterSettings, node: NodeSettings, seat: int, neighbours: int) -> None:
        self._seat, self._neighbours = seat, neighbours
        super().__init__(cluster.name_of(seat), cluster, node)

    def _create(self) -> Server:
        from embedps_server.shard.server import ShardServer

        cluster, folder = self._cluster, Path(self._node.data_dir, self._name)
        if cluster.replicas == 1:
            refuse_outdated(folder)
        else:
            unmark(folder)  # Its primary brings it up to date.
        config = ShardConfig(
            index=self._seat % cluster.shards,
            shards=cluster.shards,
            listener=self._listener(1 + self._seat),
            folder=folder,
            checkpoint_dir=cluster.checkpoint_dir,
            durability=cluster.durability,
            security=self._node.security(cluster),
            memory_budget=self._node.memory_budget,
            neighbours=self._neighbours,
            node=self._node.advertise,
            replica=self._seat // cluster.shards,
            replicas=cluster.replicas,
        )
        return ShardServer(config)
