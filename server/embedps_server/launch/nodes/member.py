"""A joined node: it reports to the head, and runs the replicas that the head gives it."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedps._core.errors import AlreadyExists, Error, Unavailable
from embedps.v1 import admin_pb2, nodes_pb2
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps_server.config import Listener, Security
from embedps_server.launch import named_actors
from embedps_server.launch.actors import ShardActor
from embedps_server.launch.nodes.heads import Heads
from embedps_server.launch.nodes.identity import identity_of, new_identity
from embedps_server.launch.nodes.orders import cluster_of, keep_orders, kept_orders
from embedps_server.launch.nodes.standby import Standby
from embedps_server.launch.settings import COORDINATOR, NodeSettings, seat_name, shard_name
from embedps_server.launch.shard_actors import ShardActors
from embedps_server.launch.shard_folders import (
    discard,
    end_lives,
    is_empty,
    mark_outdated,
    replica_folders,
    report_of,
)
from embedps_server.machine.addresses import join_address, split_address
from embedps_server.rpc.hosting import Host, after_reply

log = logging.getLogger("embedps")

# A replica whose seat has gone to another node gets no time for a snapshot: its folder goes too.
_DROP_SECONDS = 1.0
# As long as psctl down waits for the other nodes' snapshots.
_DISMISSAL_SECONDS = 600.0


def _names(orders: NodeOrders) -> dict[str, int]:
    return {seat_name(seat, orders.settings.shards): seat for seat in orders.seats}


class Member:
    def __init__(
        self,
        node: NodeSettings,
        heads: Sequence[str],
        join_token: str,
        warn: Callable[[str], None],
        leave: Callable[[], None],
    ) -> None:
        """`leave` ends the node, after `psctl down`."""
        self._node, self._named_heads, self._leave = node, heads, leave
        self._kept = kept_orders(node.data_dir)
        self._heads = Heads(heads, self._kept.coordinators, join_token)
        self._standby = Standby(node, join_token, warn)
        self._actors = ShardActors(node.logs, ())
        # Guards the orders, and is held while actors are started or stopped for them.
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
            zone=node.zone,
        )

    def actor_names(self) -> list[str] | None:
        """Those that should be serving. None until the head has said which."""
        orders = self._orders
        return [*_names(orders), *[COORDINATOR] * self._standby.runs] if orders.HasField("settings") else None

    def coordinators(self) -> list[str]:
        """Where they may serve clients, as host:port. Empty until the head has given orders."""
        port = self._orders.settings.port
        hosts = dict.fromkeys(split_address(each)[0] for each in (*self._named_heads, *self._heads.learned))
        return [join_address(host, port) for host in hosts if port]

    def report(self) -> Error | None:
        """Report once, and obey. Returns what went wrong; a node that was never let in raises a refusal."""
        try:
            orders = self._heads.send(self._fresh_report())
        except Error as error:
            self._go_on_after(error)
            return error
        if self._complaint:
            log.info("the head answers again")
        self._has_joined, self._complaint = True, ""
        if orders.is_copy:
            log.warning("this data folder is a copy of one that is in use: going on as a new node")
            end_lives(self._node.data_dir)
            self._report.identity = new_identity(self._node.data_dir)
        if orders.HasField("settings"):
            self._keep(orders)
            self._obey(orders)
            self._standby.obey(orders)
            self._clear_folders(orders)
        return None

    def _go_on_after(self, error: Error) -> None:
        if isinstance(error, AlreadyExists):
            self._obey(NodeOrders())
        elif not self._has_joined and not isinstance(error, Unavailable):
            raise error
        elif self._kept.HasField("standby"):
            # The head may be gone for good, and every other node starting too.
            self._standby.obey(self._kept)
        complaint = str(error)
        if isinstance(error, Unavailable):
            complaint = "the head does not answer; this node's shards go on serving"
        if self._has_joined and complaint != self._complaint:
            log.warning("%s", complaint)
            self._complaint = complaint

    def _keep(self, orders: NodeOrders) -> None:
        kept = NodeOrders()
        if orders.HasField("standby"):
            others = self._heads.learned
            kept = NodeOrders(settings=orders.settings, standby=orders.standby, coordinators=others)
        if kept != self._kept:
            self._kept = kept
            try:
                keep_orders(self._node.data_dir, kept)
            except OSError as error:
                log.warning("cannot keep the orders, so a restart may need the head: %s", error)

    def _fresh_report(self) -> NodeReport:
        report, seats, data_dir = self._report, self._orders.seats, self._node.data_dir
        folders = replica_folders(data_dir)
        del report.folders[:]
        report.folders.extend(report_of(data_dir, index, replica) for index, replica in folders)
        report.given[:] = seats
        held = {index for index, replica in folders if replica == 0}
        held.update(seat for seat in seats if seat < self._orders.settings.shards)
        report.empty[:] = [index for index in sorted(held) if is_empty(data_dir, index)]
        starting = {name: seat for name, seat in _names(self._orders).items() if seat not in report.started}
        for name, state in named_actors.ask_all(starting, "state", 0.2).items():
            if state.serving:
                report.started.append(starting[name])
            report.problems[starting[name]] = str(state.problem or "")
        return report

    def _obey(self, orders: NodeOrders) -> None:
        with self._lock:
            was, report = self._orders, self._report
            if self._dismissed or (orders.settings, orders.seats) == (was.settings, was.seats):
                return
            staying = set(was.seats) & set(orders.seats) if orders.settings == was.settings else set()
            # Only with several replicas does the budget leave room for one more.
            if orders.settings.replicas == 1 and orders.neighbours > was.neighbours:
                staying.clear()
            if leaving := [name for name, seat in _names(was).items() if seat not in staying]:
                log.info("stopping %s: the head has other orders", ", ".join(leaving))
                are_lost = orders.settings == was.settings and was.settings.replicas > 1
                named_actors.remove(leaving, _DROP_SECONDS if are_lost else None)
            report.started[:] = sorted(staying.intersection(report.started))
            report.problems.clear()
            report.settings.CopyFrom(orders.settings)
            budget = self._node.memory_budget or orders.settings.memory_budget or None
            cluster, node = cluster_of(orders), replace(self._node, memory_budget=budget)
            for name, seat in _names(orders).items():
                if seat not in staying:
                    named_actors.create(ShardActor, name, cluster, node, seat, orders.neighbours)
            self._orders, self._actors = orders, ShardActors(node.logs, _names(orders))

    def _clear_folders(self, orders: NodeOrders) -> None:
        """The head asks again for as long as a folder is reported."""
        for index in orders.outdated:
            with contextlib.suppress(OSError):
                mark_outdated(self._node.data_dir, index)
                log.warning("%s runs on another node: its folder here is outdated", shard_name(index))
        for seat in set(orders.discarded).difference(self._orders.seats):
            with contextlib.suppress(OSError):
                discard(Path(self._node.data_dir, name := seat_name(seat, orders.settings.shards)))
                log.info("%s is in step on another node: deleted its folder here", name)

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
            reply = admin_pb2.ShutdownReply(killed_replicas=self._actors.stop())
        # A coordinator here may be the one that psctl is waiting for.
        if not named_actors.ask_all([COORDINATOR], "knows_who_is_in_charge").get(COORDINATOR):
            after_reply(context, self._leave)
        else:
            # In case the one in charge dies before it dismisses this one.
            timer = threading.Timer(_DISMISSAL_SECONDS, self._leave)
            timer.daemon = True
            timer.start()
        return reply
