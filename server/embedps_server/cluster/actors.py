"""The Ray actors. Each keeps one gRPC server; rows never pass through Ray."""

import contextlib
import faulthandler
import logging
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import ray

from ..service.config import CoordinatorConfig, Listener, ShardAddress, ShardConfig
from . import logs, run_marker
from .addresses import LOOPBACK, join_address
from .errors import ClusterError, error_kind
from .placement import Site
from .ray_node import PLAN_VARIABLE, SCRATCH_VARIABLE
from .settings import COORDINATOR, ClusterSettings, NodeSettings, Plan, shard_name
from .warm_up import load_kernels

log = logging.getLogger("embedps")

# A node asks its actors to stop by making this file in its scratch folder. That works without a head.
STOP_FILE = "stop"
_RETRY_S = 1.0


class _Server(Protocol):
    def stop(self) -> None: ...


@dataclass(frozen=True)
class Layout:
    """What every actor is created with, and Ray keeps for its restarts."""

    cluster: ClusterSettings
    sites: tuple[Site, ...]
    # The head's settings. They hold its token only on someone else's Ray, whose nodes have none.
    defaults: NodeSettings


def settings_here(defaults: NodeSettings) -> NodeSettings:
    return Plan.from_json(os.environ[PLAN_VARIABLE]).node if PLAN_VARIABLE in os.environ else defaults


class _Host:
    """Starts a server and stops it. The constructor never raises: Ray would not restart the actor."""

    def __init__(self, name: str, layout: Layout) -> None:
        self._name = name
        self._layout = layout
        self._node = settings_here(layout.defaults)
        self._node_id = ray.get_runtime_context().get_node_id()
        # Guards the two below, and is held while the server starts or stops.
        self._lock = threading.Lock()
        self._server: _Server | None = None
        self._stopped = False
        self._tried = threading.Event()
        self._problem: ClusterError | None = None
        threading.Thread(target=self._keep, name="embedps-host", daemon=True).start()

    def _create(self) -> _Server:
        raise NotImplementedError

    def _listener(self, offset: int) -> Listener:
        cluster = self._layout.cluster
        metrics_port = cluster.metrics_port + offset if cluster.metrics_port else None
        return Listener(self._node.host, cluster.port + offset, metrics_port)

    def _keep(self) -> None:
        scratch = os.environ.get(SCRATCH_VARIABLE)
        while not self._stopped and not (scratch and Path(scratch, STOP_FILE).exists()):
            with self._lock:
                if self._server is None and not self._stopped:
                    self._try_to_start()
            time.sleep(0.1 if self._server else _RETRY_S)
        self.stop()

    def _open_log(self) -> None:
        logs.log_to(self._node.logs, self._name)
        faulthandler.enable((self._node.logs / f"{self._name}.stderr").open("a"))
        if last := run_marker.read(self._node.logs, self._name):
            log.warning("%s restarted: %s", self._name, run_marker.why_it_ended(last, self._node_id))
        self._mark()

    def _mark(self, ended_because: str = "") -> None:
        run_marker.write(
            self._node.logs, self._name, run_marker.Run(os.getpid(), self._node_id, ended_because)
        )

    def _try_to_start(self) -> None:
        began = time.monotonic()
        try:
            if not self._tried.is_set():
                self._open_log()
                load_kernels()
            self._server = self._create()
        except Exception as error:
            kind = error_kind(error)
            problem = ClusterError(kind or "Error", f"{self._name} cannot start: {error}")
            if str(problem) != str(self._problem):
                log.error("%s", problem, exc_info=kind is None)
            self._problem = problem
        else:
            self._problem = None
            log.info(
                "%s is up as process %d, after %.1f s", self._name, os.getpid(), time.monotonic() - began
            )
        self._tried.set()

    def ping(self) -> int:
        return os.getpid()

    def started(self) -> tuple[int, ClusterError | None]:
        """Wait for the first attempt to serve. Returns the process id and what is in the way, if anything."""
        self._tried.wait()
        return os.getpid(), self._problem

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
            run_marker.remove(self._node.logs, self._name)

    def restart(self, cleanly: bool) -> None:
        if cleanly:
            self.stop()
        self._mark("an operator asked for it")
        os._exit(0)

    def read_log(self, lines: int, offset: int | None) -> tuple[str, int]:
        with contextlib.suppress(FileNotFoundError):
            return logs.read(self._node.logs, self._name, lines, offset)
        return "", 0


class Shard(_Host):
    def __init__(self, index: int, layout: Layout) -> None:
        self._index = index
        super().__init__(shard_name(index), layout)

    def _create(self) -> _Server:
        from ..service.shard_server import ShardServer

        node, layout = self._node, self._layout
        host = layout.sites[self._index].host
        config = ShardConfig(
            index=self._index,
            shards=layout.cluster.shards,
            listener=self._listener(1 + self._index),
            folder=Path(node.data_dir, self._name),
            checkpoint_dir=layout.cluster.checkpoint_dir,
            durability=layout.cluster.durability,
            security=node.security,
            memory_budget=node.memory_budget or layout.defaults.memory_budget,
            neighbours=sum(site.host == host for site in layout.sites),
            node=host,
        )
        return ShardServer(config)


class Coordinator(_Host):
    def __init__(self, layout: Layout) -> None:
        super().__init__(COORDINATOR, layout)

    def _create(self) -> _Server:
        from ..service.coordinator_server import CoordinatorServer
        from .admin import ADMIN_SERVICE, Admin

        cluster = self._layout.cluster
        shards = tuple(
            ShardAddress(
                join_address(site.host, port), join_address(LOOPBACK, port) if site.on_loopback else ""
            )
            for port, site in enumerate(self._layout.sites, cluster.port + 1)
        )
        config = CoordinatorConfig(
            listener=self._listener(0),
            folder=Path(self._node.data_dir, self._name),
            shards=shards,
            checkpoint_dir=cluster.checkpoint_dir,
            durability=cluster.durability,
            security=self._node.security,
        )
        return CoordinatorServer(config, [(ADMIN_SERVICE, Admin(cluster, self._node.logs, self.stop))])
