"""The head's join port, which the coordinator's process serves."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from embedps._core.clock import Clock
from embedps._core.errors import Error, InvalidArgument, Unavailable
from embedps.v1 import nodes_pb2
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps_server.config import Listener, Security, ShardAddress
from embedps_server.launch.nodes.attendance import Attendance
from embedps_server.launch.nodes.orders import plan_of
from embedps_server.launch.nodes.replica_roster import ReplicaRoster
from embedps_server.launch.nodes.roster import Roster
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.sites import Site, recall_placement, remember_sites, shard_addresses
from embedps_server.machine.addresses import join_address
from embedps_server.rpc.hosting import Host

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer

log = logging.getLogger("embedps")

_NO_STANDBYS = "this head keeps the catalog in a file, and has no standbys"


class HeadService:
    """Listens from its construction on."""

    def __init__(
        self, cluster: ClusterSettings, node: NodeSettings, join_token: str, leave: Callable[[], None]
    ) -> None:
        """`leave` ends the coordinator, and its node."""
        self._cluster, self._node, self._leave = cluster, node, leave
        # Set once it serves.
        self.coordinator: CoordinatorServer | None = None
        # Guards the plan and the roster, and orders what the coordinator is told.
        self._lock = threading.Lock()
        self._plan = plan_of(cluster, node)
        self._roster = self._roster_from(cluster, *recall_placement(node.data_dir))
        self._remembered: Sequence[Site] = self._roster.sites
        self._write_failure = ""
        self._host = Host(Listener(node.host, cluster.join_port), Security(join_token))
        self._host.start([(nodes_pb2.DESCRIPTOR.services_by_name["Head"], self)])

    def _roster_from(self, cluster: ClusterSettings, sites: Sequence[Site], shards: int) -> Attendance:
        before = sites[: cluster.seats] if shards == cluster.shards else []
        if cluster.replicas == 1:
            return Roster(cluster.shards, cluster.nodes, before, Clock())
        return ReplicaRoster(cluster, before, self, Clock())

    def is_sure(self) -> bool:
        return True

    def cluster_id(self) -> int:
        return self.coordinator.cluster_id() if self.coordinator else 0

    def life_in_step(self, seat: int) -> int | None:
        return self.coordinator.life_in_step(seat) if self.coordinator else None

    def can_do_without(self, seat: int) -> bool:
        return self.coordinator is not None and self.coordinator.can_do_without(seat)

    def all_in_step(self) -> bool:
        return self.coordinator is not None and self.coordinator.all_in_step()

    def Report(self, report: NodeReport, _context: Any) -> NodeOrders:
        if not (report.identity and report.host and report.start):
            raise InvalidArgument("a node's report needs an identity, a host and a start")
        if report.tls != (self._node.cert_file is not None):
            raise InvalidArgument(
                f"TLS must be on for all nodes or none; {report.host} differs from the head"
            )
        if report.settings.shards != self._cluster.shards:
            del report.given[:]
        if report.settings != self._plan.settings:
            del report.started[:]
        if self._cluster.durability == "none":
            # The rows are in memory, so an empty folder says nothing.
            del report.empty[:]
        with self._lock:
            return self._orders_for(report)

    def _orders_for(self, report: NodeReport) -> NodeOrders:
        roster = self._roster
        if roster.is_copy(report):
            return NodeOrders(is_copy=True)
        roster.hear(report)
        if not roster.sites:
            return NodeOrders()
        self._remember()
        self._relocate()
        return NodeOrders(
            settings=self._plan.settings,
            seats=roster.seats_of(report.identity),
            neighbours=roster.neighbours_of(report.identity),
            outdated=roster.outdated_on(report.identity),
            discarded=roster.discarded_on(report.identity),
        )

    def _relocate(self) -> None:
        if self.coordinator:
            # With more seats than it knows of, this coordinator is about to be restarted.
            sites = self._roster.sites[: self._cluster.seats]
            self.coordinator.relocate(shard_addresses(sites, self._cluster))

    def StandBy(self, request: nodes_pb2.StandByRequest, _context: Any) -> nodes_pb2.StandByReply:
        raise Unavailable(_NO_STANDBYS)

    def Dismiss(self, request: nodes_pb2.DismissRequest, context: Any) -> nodes_pb2.DismissReply:
        raise Unavailable(_NO_STANDBYS)

    def _remember(self) -> None:
        try:
            if self._remembered != self._roster.sites:
                remember_sites(self._node.data_dir, self._roster.sites, self._cluster.shards)
                self._remembered = self._roster.sites
        except OSError as error:
            if str(error) != self._write_failure:
                log.warning("cannot note where the shards run: %s", error)
            self._write_failure = str(error)

    def addresses(self) -> tuple[ShardAddress, ...]:
        """By seat, or none while a new cluster waits for its nodes."""
        with self._lock:
            return shard_addresses(self._roster.sites, self._cluster) if self._roster.sites else ()

    def refusal(self) -> Error | None:
        """Why the cluster cannot start as it was asked to."""
        with self._lock:
            return None if self._roster.sites else self._roster.conflict

    def obstacles(self) -> dict[int, str] | None:
        with self._lock:
            return self._roster.obstacles() if self._roster.sites else None

    def knows_who_is_in_charge(self) -> bool:
        return True

    def is_reported_in_step(self) -> bool:
        """As `all_in_step`, on the word of whichever coordinator is in charge."""
        return self.all_in_step()

    def other_coordinators(self) -> list[str]:
        """The join ports where there may be one."""
        return []

    def nodes(self) -> dict[str, list[int]] | None:
        """By the address of each node's own service, its seats. None until they have had time to report."""
        with self._lock:
            if not self._roster.has_heard_all():
                return None
            return {
                join_address(report.host, report.port): self._roster.seats_of(report.identity)
                for report in self._roster.reports()
            }

    def stop(self) -> None:
        self._host.stop()
