"""A joined node: it reports to the head, and runs the replicas that the head gives it."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedps._core.errors import AlreadyExists, Error, Unavailable
from embedps.v1 import admin_pb2, nodes_pb2
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps_server.config import Listener, Security
from embedps_server.launch import named_actors
from embedps_server.launch.crew import Crew
from embedps_server.launch.left_overs import discard, empty_the_bin
from embedps_server.launch.nodes.heads import Heads
from embedps_server.launch.nodes.identity import identity_of, new_identity
from embedps_server.launch.nodes.orders import cluster_of, keep_orders, kept_orders, post_from
from embedps_server.launch.nodes.standby import Standby
from embedps_server.launch.polling import Polling
from embedps_server.launch.posts import parse_name, plain_name
from embedps_server.launch.settings import COORDINATOR, LaunchSettings
from embedps_server.launch.shard_actors import read_logs, restart_actor
from embedps_server.launch.shard_folders import (
    end_lives,
    folder_reports,
    is_empty,
    mark_outdated,
    name_of,
)
from embedps_server.machine.addresses import join_address, split_address
from embedps_server.rpc.hosting import Host, after_reply

log = logging.getLogger("embedps")

# As long as psctl down waits for the other nodes' snapshots.
_DISMISSAL_SECONDS = 600.0


class Member:
    def __init__(
        self, launch: LaunchSettings, warn: Callable[[str], None], leave: Callable[[], None]
    ) -> None:
        """`leave` ends the node, after `psctl down`."""
        node, heads, join_token = launch.node, launch.heads, launch.join_token
        self._node, self._named_heads, self._leave = node, heads, leave
        self._kept = kept_orders(node.data_dir)
        self._heads = Heads(heads, self._kept.coordinators, join_token)
        self._standby = Standby(node, join_token, warn)
        self._crew = Crew(node.logs)
        # Guards the orders, and is held while actors are started or stopped for them.
        self._lock = threading.Lock()
        self._orders = NodeOrders()
        self._dismissed = False
        self._has_joined = self._is_removed = False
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
            ports=node.ports,
            http_port=launch.http_port or 0,
        )
        # A large folder takes longer to delete than a node may be silent.
        Polling(lambda: empty_the_bin(node.data_dir))

    def actor_names(self) -> list[str] | None:
        """Those that should be serving. None until the head has said which."""
        present = [name for name, post in self._crew.posts.items() if not post.is_coming]
        return [*present, *[COORDINATOR] * self._standby.runs] if self._orders.HasField("settings") else None

    def coordinators(self) -> list[str]:
        """Where they may serve clients, as host:port. Empty until the head has given orders."""
        port = self._orders.settings.port
        hosts = dict.fromkeys(split_address(each)[0] for each in (*self._named_heads, *self._heads.learned))
        return [join_address(host, port) for host in hosts if port]

    def report(self) -> Error | None:
        """Report once, and obey. Returns what went wrong; a node that was never let in raises a refusal."""
        try:
            orders = self._heads.send(self._fresh_report(), self._standby.join_ports)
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
        if orders.is_removed and not self._is_removed:
            log.warning("this node has been removed from the cluster, and can be stopped")
        self._is_removed = orders.is_removed
        # One that may have been deposed knows of no scaling since, and would end its replicas.
        if orders.HasField("settings") and not (orders.in_doubt and self._orders.HasField("settings")):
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
        report, data_dir = self._report, self._node.data_dir
        del report.folders[:]
        report.folders.extend(folder_reports(data_dir))
        names = {*map(name_of, report.folders), *self._crew.posts}
        report.empty[:] = [name for name in sorted(names) if is_empty(Path(data_dir, name))]
        starting = {post_from(each.post).name: each for each in report.processes if not each.has_started}
        for name, state in named_actors.ask_all(starting, "state", 0.2).items():
            starting[name].has_started, starting[name].problem = state.serving, str(state.problem or "")
        return report

    def _obey(self, orders: NodeOrders) -> None:
        with self._lock:
            was, report = self._orders, self._report
            if self._dismissed or (orders.settings, orders.posts) == (was.settings, was.posts):
                return
            if orders.settings != was.settings and self._crew.posts:
                log.info("stopping %s: the head has other orders", ", ".join(self._crew.posts))
                self._crew.stop_all()
            posts = [*map(post_from, orders.posts)]
            self._crew.keep_only(posts)
            started = {post_from(each.post) for each in report.processes if each.has_started}
            started.intersection_update(self._crew.posts.values())
            del report.processes[:]
            for message, post in zip(orders.posts, posts, strict=True):
                report.processes.add(post=message, has_started=post in started)
            report.settings.CopyFrom(orders.settings)
            budget = self._node.memory_budget or orders.settings.memory_budget or None
            self._crew.start(cluster_of(orders), replace(self._node, memory_budget=budget), posts)
            self._orders = orders

    def _clear_folders(self, orders: NodeOrders) -> None:
        """The head asks again for as long as a folder is reported."""
        data_dir = self._node.data_dir
        for name in filter(parse_name, orders.outdated):
            with contextlib.suppress(OSError):
                mark_outdated(Path(data_dir, name))
                log.warning("%s runs on another node: its folder here is outdated", name)
        for name in set(filter(parse_name, orders.discarded)).difference(self._crew.posts):
            discard(Path(data_dir, name))

    def ReadLogs(self, request: admin_pb2.ReadLogsRequest, _context: Any) -> admin_pb2.ReadLogsReply:
        own = {*map(plain_name, self._crew.posts)}
        return admin_pb2.ReadLogsReply(logs=read_logs(self._node.logs, own, request))

    def RestartShard(
        self, request: nodes_pb2.RestartReplicaRequest, context: Any
    ) -> admin_pb2.RestartShardReply:
        if request.name not in self._crew.posts:
            raise Unavailable(f"{request.name[:80]} is not running")
        return admin_pb2.RestartShardReply(pid=restart_actor(request.name, request.force, context))

    def Shutdown(self, _request: admin_pb2.ShutdownRequest, context: Any) -> admin_pb2.ShutdownReply:
        log.info("stopping this node: an operator asked for it")
        with self._lock:
            self._dismissed = True
            reply = admin_pb2.ShutdownReply(killed_replicas=self._crew.stop_all())
        # A coordinator here may be the one that psctl is waiting for.
        if not named_actors.ask_all([COORDINATOR], "knows_who_is_in_charge").get(COORDINATOR):
            after_reply(context, self._leave)
        else:
            # In case the one in charge dies before it dismisses this one.
            timer = threading.Timer(_DISMISSAL_SECONDS, self._leave)
            timer.daemon = True
            timer.start()
        return reply
