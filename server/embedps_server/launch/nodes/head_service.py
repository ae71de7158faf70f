"""The head's join port, which the coordinator's process serves."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from embedps._core.clock import Clock
from embedps._core.errors import InvalidArgument
from embedps.v1 import nodes_pb2
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps_server.config import Listener, Security, ShardAddress
from embedps_server.launch.nodes.roster import Roster
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.sites import Site, recall_sites, remember_sites, shard_addresses
from embedps_server.machine.addresses import join_address
from embedps_server.rpc.hosting import Host

log = logging.getLogger("embedps")


class HeadService:
    """Listens from its construction on."""

    def __init__(self, cluster: ClusterSettings, node: NodeSettings, join_token: str) -> None:
        self._cluster, self._node = cluster, node
        self._settings = NodeOrders.Settings(
            shards=cluster.shards,
            port=cluster.port,
            metrics_port=cluster.metrics_port or 0,
            socket_port=cluster.socket_port or 0,
            read_token_digest=cluster.read_token_digest,
            checkpoint_dir=cluster.checkpoint_dir,
            durability=cluster.durability,
            memory_budget=node.memory_budget or 0,
        )
        # Guards the roster, and orders what `on_report` is told.
        self._lock = threading.Lock()
        self._remembered: Sequence[Site] = recall_sites(node.data_dir)
        self._roster = Roster(cluster.shards, cluster.nodes, self._remembered, Clock())
        self._write_failure = ""
        # Gets the shards' addresses.
        self.on_report: Callable[[Sequence[ShardAddress]], None] = lambda _: None
        self._host = Host(Listener(node.host, cluster.join_port), Security(join_token))
        self._host.start([(nodes_pb2.DESCRIPTOR.services_by_name["Head"], self)])

    def Report(self, report: NodeReport, _context: Any) -> NodeOrders:
        if not (report.identity and report.host and report.start):
            raise InvalidArgument("a node's report needs an identity, a host and a start")
        if report.tls != (self._node.cert_file is not None):
            raise InvalidArgument(
                f"TLS must be on for all nodes or none; {report.host} differs from the head"
            )
        if report.settings != self._settings:
            del report.started[:]
        if self._cluster.durability == "none":
            # The rows are in memory, so an empty folder says nothing.
            del report.empty[:]
        with self._lock:
            roster = self._roster
            if roster.is_copy(report):
                return NodeOrders(is_copy=True)
            roster.hear(report)
            if not roster.sites:
                return NodeOrders()
            self._remember()
            self.on_report(shard_addresses(roster.sites, self._cluster.port))
            return NodeOrders(
                settings=self._settings,
                shards=roster.shards_of(report.identity),
                neighbours=roster.neighbours_of(report.identity),
                outdated=roster.outdated_on(report.identity),
            )

    def _remember(self) -> None:
        try:
            if self._remembered != self._roster.sites:
                remember_sites(self._node.data_dir, self._roster.sites)
                self._remembered = self._roster.sites
        except OSError as error:
            if str(error) != self._write_failure:
                log.warning("cannot note where the shards run: %s", error)
            self._write_failure = str(error)

    def addresses(self) -> tuple[ShardAddress, ...]:
        """The shards', or none while a new cluster waits for its nodes."""
        with self._lock:
            if self._roster.conflict and not self._roster.sites:
                raise self._roster.conflict
            return shard_addresses(self._roster.sites, self._cluster.port)

    def obstacles(self) -> dict[int, str]:
        with self._lock:
            return self._roster.obstacles()

    def nodes(self) -> dict[str, list[int]] | None:
        """By the address of each node's own service, its shards. None until they have had time to report."""
        with self._lock:
            if not self._roster.has_heard_all():
                return None
            return {
                join_address(report.host, report.port): self._roster.shards_of(report.identity)
                for report in self._roster.reports()
            }
