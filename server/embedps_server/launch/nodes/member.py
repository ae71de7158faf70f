"""A joined node: it reports to the head, and runs the shards that the head gives it."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import grpc

from embedps._core.clock import Clock
from embedps._core.errors import AlreadyExists, Error, Unauthenticated, Unavailable
from embedps._wire.channel import Renewal, call_metadata, open_channel
from embedps._wire.grpc_errors import error_from
from embedps.v1 import admin_pb2, nodes_pb2
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps.v1.nodes_pb2_grpc import HeadStub
from embedps_server.config import Durability, Listener, Security
from embedps_server.launch import named_actors
from embedps_server.launch.actors import ShardActor
from embedps_server.launch.nodes.identity import identity_of, new_identity
from embedps_server.launch.settings import ClusterSettings, NodeSettings, shard_name
from embedps_server.launch.shard_actors import ShardActors
from embedps_server.launch.shard_folders import is_empty, mark_outdated, shard_folders
from embedps_server.rpc.hosting import Host, after_reply

log = logging.getLogger("embedps")

_REPORT_TIMEOUT = 2.0


class Member:
    def __init__(self, node: NodeSettings, head: str, join_token: str, leave: Callable[[], None]) -> None:
        """`leave` ends the node, after `psctl down`."""
        self._node, self._head, self._leave = node, head, leave
        self._metadata = call_metadata(join_token)
        self._channel, self._renewal = open_channel(head), Renewal(Clock())
        self._actors = ShardActors(node.logs, ())
        # Guards the orders, and is held while shards are started or stopped for them.
        self._lock = threading.Lock()
        self._orders = NodeOrders()
        self._dismissed = False
        self._has_joined = False
        self._complaint = ""
        host = Host(Listener(node.host, 0), Security(join_token))
        host.start([(nodes_pb2.DESCRIPTOR.services_by_name["Node"], self)])
        self._host = host
        self._report = NodeReport(
            identity=identity_of(node.data_dir),
            start=1 + secrets.randbits(63),
            host=node.advertise,
            on_loopback=node.on_loopback,
            tls=node.cert_file is not None,
            port=host.port,
        )

    def actor_names(self) -> list[str] | None:
        """Those that should be serving. None until the head has said which."""
        orders = self._orders
        return [*map(shard_name, orders.shards)] if orders.HasField("settings") else None

    def report(self) -> Error | None:
        """Report once, and obey. Returns what went wrong; a node that was never let in raises a refusal."""
        try:
            orders = self._send(self._fresh_report())
        except Error as error:
            if isinstance(error, AlreadyExists):
                self._obey(NodeOrders())
            elif not self._has_joined and not isinstance(error, Unavailable):
                raise
            if self._has_joined:
                self._complain(error)
            return error
        if self._complaint:
            log.info("the head answers again")
        self._has_joined, self._complaint = True, ""
        if orders.is_copy:
            log.warning("this data folder is a copy of one that is in use: going on as a new node")
            self._report.identity = new_identity(self._node.data_dir)
        if orders.HasField("settings"):
            self._obey(orders)
        for index in orders.outdated:
            # The head asks again for as long as the folder is reported.
            with contextlib.suppress(OSError):
                mark_outdated(self._node.data_dir, index)
                log.warning("%s runs on another node: its folder here is outdated", shard_name(index))
        return None

    def _complain(self, error: Error) -> None:
        complaint = str(error)
        if isinstance(error, Unavailable):
            complaint = "the head does not answer; this node's shards go on serving"
        if complaint != self._complaint:
            log.warning("%s", complaint)
        self._complaint = complaint

    def _send(self, report: NodeReport) -> NodeOrders:
        try:
            return cast(NodeOrders, HeadStub(self._channel).Report(report, _REPORT_TIMEOUT, self._metadata))
        except grpc.RpcError as failure:
            error = error_from(failure, f"the head at {self._head}")
            if self._renewal.is_due(failure):
                self._channel.close()
                self._channel = open_channel(self._head)
        if isinstance(error, Unauthenticated):
            raise Unauthenticated(f"the head at {self._head} has another join token")
        raise error

    def _fresh_report(self) -> NodeReport:
        report, shards = self._report, self._orders.shards
        report.held[:] = sorted({*shard_folders(self._node.data_dir), *shards})
        report.empty[:] = [index for index in report.held if is_empty(self._node.data_dir, index)]
        starting = {shard_name(index): index for index in shards if index not in report.started}
        for name, state in named_actors.ask_all(starting, "state", 0.2).items():
            if state.serving:
                report.started.append(starting[name])
            report.problems[starting[name]] = str(state.problem or "")
        return report

    def _obey(self, orders: NodeOrders) -> None:
        with self._lock:
            was = self._orders
            if self._dismissed or (orders.settings, orders.shards) == (was.settings, was.shards):
                return
            # All of them, even if one shard came or went: they divide the memory when they start.
            if was.shards:
                log.info("stopping this node's shards: the head has other orders")
                self._actors.stop()
            del self._report.started[:]
            self._report.problems.clear()
            self._report.settings.CopyFrom(settings := orders.settings)
            cluster = ClusterSettings(
                settings.shards,
                settings.port,
                settings.checkpoint_dir,
                cast(Durability, settings.durability),
                settings.metrics_port or None,
                socket_port=settings.socket_port or None,
                read_token_digest=settings.read_token_digest,
            )
            node = replace(
                self._node, memory_budget=self._node.memory_budget or settings.memory_budget or None
            )
            for index in orders.shards:
                named_actors.create(ShardActor, shard_name(index), cluster, node, index, orders.neighbours)
            self._orders, self._actors = orders, ShardActors(node.logs, orders.shards)

    def ReadLogs(self, request: admin_pb2.ReadLogsRequest, _context: Any) -> admin_pb2.ReadLogsReply:
        return admin_pb2.ReadLogsReply(logs=self._actors.read_logs(request))

    def RestartShard(
        self, request: admin_pb2.RestartShardRequest, context: Any
    ) -> admin_pb2.RestartShardReply:
        return admin_pb2.RestartShardReply(pid=self._actors.restart(request, context))

    def Shutdown(self, _request: admin_pb2.ShutdownRequest, context: Any) -> admin_pb2.ShutdownReply:
        log.info("stopping this node: an operator asked for it")
        with self._lock:
            self._dismissed = True
            reply = admin_pb2.ShutdownReply(killed=self._actors.stop())
        after_reply(context, self._leave)
        return reply
