"""The Admin service, which runs in the coordinator's actor and reaches the shards through Ray."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import psutil
import ray
from ray.exceptions import RayError

import embedps
from embedps.v1 import admin_pb2

from . import deployment, logs
from .ray_node import KEEPER_VARIABLE, dismiss_nodes
from .settings import COORDINATOR, ClusterSettings, shard_name

log = logging.getLogger("embedps")

ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
_LOG_WAIT_S = 2.0


class Admin:
    def __init__(
        self, cluster: ClusterSettings, log_folder: Path, stop_coordinator: Callable[[], None]
    ) -> None:
        self._cluster = cluster
        self._log_folder = log_folder
        self._stop_coordinator = stop_coordinator
        self._shards = [shard_name(index) for index in range(cluster.shards)]

    def ReadLogs(
        self, request: admin_pb2.ReadLogsRequest, _: grpc.ServicerContext
    ) -> admin_pb2.ReadLogsReply:
        known = [logs.NODE, COORDINATOR, *self._shards]
        if unknown := set(request.sources) - set(known):
            raise embedps.NotFound(f"there is no log {min(unknown)[:80]!r}; there are {', '.join(known)}")
        here = logs.sources_in(self._log_folder)
        reply = admin_pb2.ReadLogsReply()
        asked = []
        for source in dict.fromkeys(request.sources or known):
            entry = reply.logs.add(source=source)
            offset = request.offsets.get(source)
            if source in here:
                entry.text, entry.offset = logs.read(self._log_folder, source, request.lines, offset)
                continue
            entry.problem = "it does not answer; on its node, use psctl logs --data-dir"
            if actor := deployment.find(source):
                asked.append((entry, actor.read_log.remote(request.lines, offset)))
        deadline = time.monotonic() + _LOG_WAIT_S
        for entry, answer in asked:
            with contextlib.suppress(RayError):
                entry.text, entry.offset = ray.get(answer, timeout=max(deadline - time.monotonic(), 0))
                entry.problem = ""
        return reply

    def _check_rows_may_go(self, discard_rows: bool, what: str) -> None:
        if self._cluster.durability == "none" and not discard_rows:
            raise embedps.InvalidArgument(f'durability is "none": {what} loses all but its checkpoints')

    def RestartShard(
        self, request: admin_pb2.RestartShardRequest, context: grpc.ServicerContext
    ) -> admin_pb2.RestartShardReply:
        name = shard_name(request.index)
        actor = deployment.find(name)
        if actor is None:
            raise embedps.NotFound(
                f"there is no shard {request.index}; there are 0 to {len(self._shards) - 1}"
            )
        self._check_rows_may_go(request.discard_rows, f"restarting shard {request.index}")
        try:
            old_pid = ray.get(actor.ping.remote(), timeout=deployment.ANSWER_S)
        except RayError:
            old_pid = None
            log.warning("killing %s, which does not answer: an operator asked for a restart", name)
            ray.kill(actor, no_restart=False)
        else:
            log.info("restarting %s: an operator asked for it", name)
            actor.restart.remote(not request.force)
        return admin_pb2.RestartShardReply(pid=self._await_successor(actor, name, old_pid, context))

    def _await_successor(
        self, actor: Any, name: str, old_pid: int | None, context: grpc.ServicerContext
    ) -> int:
        while context.is_active():
            answer = actor.started.remote()
            while context.is_active() and not ray.wait([answer], timeout=0.5)[0]:
                pass
            with contextlib.suppress(RayError):
                pid, problem = ray.get(answer, timeout=0)
                if pid != old_pid and not problem:
                    return int(pid)
            time.sleep(0.1)
        raise embedps.Unavailable(f"{name} is not back yet; see psctl logs {name}")

    def Shutdown(
        self, request: admin_pb2.ShutdownRequest, context: grpc.ServicerContext
    ) -> admin_pb2.ShutdownReply:
        self._check_rows_may_go(request.discard_rows, "stopping the cluster")
        log.info("stopping the cluster: an operator asked for it")
        killed = deployment.remove(self._shards)
        reply = admin_pb2.ShutdownReply(killed=sorted(self._shards.index(name) for name in killed))
        if not self._cluster.ray_address:
            with contextlib.suppress(psutil.Error):
                keeper = psutil.Process(int(os.environ[KEEPER_VARIABLE]))
                reply.last_pid, reply.last_pid_started = keeper.pid, keeper.create_time()
        leave = threading.Timer(0.2, self._leave)
        if not context.add_callback(leave.start):
            leave.start()
        return reply

    def _leave(self) -> None:
        self._stop_coordinator()
        if self._cluster.ray_address:
            ray.kill(ray.get_actor(COORDINATOR))
        else:
            dismiss_nodes()
