"""The Admin service, which runs in the coordinator's actor."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import grpc
import psutil

from embedps._core.errors import InvalidArgument, NotFound, Unavailable
from embedps.v1 import admin_pb2
from embedps_server.launch import logs, named_actors
from embedps_server.launch.posts import plain_name, shard_name
from embedps_server.launch.ray_node import KEEPER_VARIABLE
from embedps_server.launch.settings import COORDINATOR, ClusterSettings
from embedps_server.launch.site_map import EpochPlaces
from embedps_server.rpc.hosting import after_reply

log = logging.getLogger("embedps")

ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["Admin"]


class ShardProcesses(Protocol):
    def present(self) -> EpochPlaces: ...

    def read_logs(self, request: admin_pb2.ReadLogsRequest) -> list[admin_pb2.Log]:
        """Those of the request's sources that are shards, and can be read."""

    def restart(self, name: str, force: bool, context: grpc.ServicerContext) -> int:
        """Returns the next process's id, once that serves."""

    def stop(self) -> list[str]:
        """Ends them for good. Returns the names of those that did not stop cleanly."""

    def dismiss(self) -> None:
        """After `stop`, ends the other coordinators. One of them may have passed the call on."""

    def list_nodes(self) -> admin_pb2.NodeList: ...

    def drain(self, name: str, undo: bool) -> admin_pb2.NodeList: ...

    def remove(self, name: str, accept_loss: bool) -> admin_pb2.NodeList: ...

    def rebalance(self) -> admin_pb2.NodeList: ...


class Admin:
    def __init__(
        self, cluster: ClusterSettings, log_folder: Path, shards: ShardProcesses, leave: Callable[[], None]
    ) -> None:
        """`leave` ends the coordinator, and its node."""
        self._cluster, self._log_folder, self._shards, self._leave = cluster, log_folder, shards, leave

    def ReadLogs(
        self, request: admin_pb2.ReadLogsRequest, _: grpc.ServicerContext
    ) -> admin_pb2.ReadLogsReply:
        own = [logs.NODE, COORDINATOR]
        known = [*own, *map(plain_name, self._shards.present().names())]
        if unknown := set(request.sources) - set(known):
            raise NotFound(f"there is no log {min(unknown)[:80]!r}; there are {', '.join(known)}")
        request.sources[:] = list(dict.fromkeys(request.sources or known))
        found = {}
        if set(request.sources) - set(own):
            found = {entry.source: entry for entry in self._shards.read_logs(request)}
        for source in set(own) & set(request.sources):
            text, offset = logs.read_if_any(
                self._log_folder, source, request.lines, request.offsets.get(source)
            )
            found[source] = admin_pb2.Log(source=source, text=text, offset=offset)
        problem = "it does not answer; on its node, use psctl logs --data-dir"
        return admin_pb2.ReadLogsReply(
            logs=[found.get(name) or admin_pb2.Log(source=name, problem=problem) for name in request.sources]
        )

    def _check_rows_may_go(self, discard_rows: bool, what: str) -> None:
        if self._cluster.durability == "none" and not discard_rows:
            raise InvalidArgument(f'durability is "none": {what} loses all but its checkpoints')

    def RestartShard(
        self, request: admin_pb2.RestartShardRequest, context: grpc.ServicerContext
    ) -> admin_pb2.RestartShardReply:
        epoch, shards, count = self._shards.present().formation
        if request.index >= shards:
            raise NotFound(f"there is no shard {request.index}; there are 0 to {shards - 1}")
        if request.replica >= count:
            raise NotFound(f"there is no replica {request.replica}; a shard has {count}, numbered from 0")
        self._check_rows_may_go(request.discard_rows, f"restarting shard {request.index}")
        name = shard_name(request.index, request.replica, epoch)
        return admin_pb2.RestartShardReply(pid=self._shards.restart(name, request.force, context))

    def RestartCoordinator(
        self, request: admin_pb2.RestartCoordinatorRequest, context: grpc.ServicerContext
    ) -> admin_pb2.RestartCoordinatorReply:
        if request.pid == os.getpid():
            if (actor := named_actors.find(COORDINATOR)) is None:
                raise Unavailable("the coordinator is stopping")
            log.info("restarting the coordinator: an operator asked for it")
            after_reply(context, lambda: actor.restart.remote(True))
        return admin_pb2.RestartCoordinatorReply(pid=os.getpid())

    def Shutdown(
        self, request: admin_pb2.ShutdownRequest, context: grpc.ServicerContext
    ) -> admin_pb2.ShutdownReply:
        self._check_rows_may_go(request.discard_rows, "stopping the cluster")
        log.info("stopping the cluster: an operator asked for it")
        names, present = self._shards.stop(), self._shards.present()
        killed = {seat: plain_name(name) for seat, name in enumerate(present.names()) if name in names}
        reply = admin_pb2.ShutdownReply(
            killed=sorted({seat % present.formation.shards for seat in killed}),
            killed_replicas=sorted(killed.values()),
        )
        if not self._cluster.ray_address:
            with contextlib.suppress(psutil.Error):
                keeper = psutil.Process(int(os.environ[KEEPER_VARIABLE]))
                reply.last_pid, reply.last_pid_started = keeper.pid, keeper.create_time()
        after_reply(context, self._end)
        return reply

    def ListNodes(self, _request: admin_pb2.ListNodesRequest, _: grpc.ServicerContext) -> admin_pb2.NodeList:
        return self._shards.list_nodes()

    def DrainNode(self, request: admin_pb2.DrainNodeRequest, _: grpc.ServicerContext) -> admin_pb2.NodeList:
        return self._shards.drain(request.name, request.undo)

    def RemoveNode(self, request: admin_pb2.RemoveNodeRequest, _: grpc.ServicerContext) -> admin_pb2.NodeList:
        return self._shards.remove(request.name, request.accept_loss)

    def Rebalance(self, _request: admin_pb2.RebalanceRequest, _: grpc.ServicerContext) -> admin_pb2.NodeList:
        return self._shards.rebalance()

    def _end(self) -> None:
        self._shards.dismiss()
        self._leave()
