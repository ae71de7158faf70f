"""The join port of a coordinator whose catalog is in etcd: the head's, or a joined node's.

The one in charge gives the orders, and keeps the site map in etcd. The others send nodes on to it.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from embedps._core.clock import Clock
from embedps._core.errors import Error, InvalidArgument, Unavailable
from embedps.v1.nodes_pb2 import (
    DismissReply,
    DismissRequest,
    NodeOrders,
    NodeReport,
    Plan,
    SharedPlacement,
    StandByReply,
    StandByRequest,
)
from embedps.v1.nodes_pb2_grpc import HeadStub
from embedps.v1.storage_pb2 import Catalog
from embedps_server.launch.nodes.attendance import REPORT_SECONDS, SILENT_SECONDS
from embedps_server.launch.nodes.calls import call_once
from embedps_server.launch.nodes.head_service import HeadService
from embedps_server.launch.nodes.orders import check_follows, cluster_of
from embedps_server.launch.nodes.planner import Planner
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.site_map import EpochPlaces, SiteMap
from embedps_server.launch.site_map_file import site_map_from_json, site_map_to_json
from embedps_server.machine.addresses import join_address, split_address
from embedps_server.rpc.hosting import after_reply

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer

log = logging.getLogger("embedps")

_CALL_S = 2.0
_CHECK_S = 1.0
# Less than it takes another coordinator to take charge.
_SURE_S = 2.5


class SharedHead(HeadService):
    def __init__(
        self,
        cluster: ClusterSettings,
        node: NodeSettings,
        join_token: str,
        leave: Callable[[], None],
        is_head: bool,
    ) -> None:
        self._join_token, self._is_head = join_token, is_head
        # `CoordinatorServer.charge`, once the planner is the one in etcd.
        self._charge = 0
        # What etcd holds, and when it last did.
        self._stored: tuple[Plan, SiteMap] | None = None
        self._stored_bytes, self._checked_at = b"", -math.inf
        # By host, when a standby last called. The lock guards it.
        self._standbys: dict[str, float] = {}
        # The last answer of the one in charge, and when to ask it again.
        self._reply: StandByReply | None = None
        self._next_call = -math.inf
        self._refusal: InvalidArgument | None = None
        super().__init__(cluster, node, join_token, leave)

    def _read_catalog(self) -> Catalog | None:
        return None

    def _step(self) -> None:
        if (coordinator := self.coordinator) is None:
            return
        if (charge := coordinator.charge) != self._charge:
            self._charge = 0
        try:
            if not charge:
                return self._stand_by()
            if not self._charge:
                self._take_charge(coordinator, charge)
        except InvalidArgument as refusal:
            self._refusal = refusal
            raise
        coordinator.standbys = [join_address(host, self._cluster.port) for host in self._standby_hosts()]
        super()._step()

    def _stand_by(self) -> None:
        if time.monotonic() >= self._next_call and (address := self._join_port_in_charge()):
            self._next_call = time.monotonic() + REPORT_SECONDS
            request = StandByRequest(host=self._node.advertise, plan=self._plan if self._is_head else None)
            with contextlib.suppress(Unavailable):
                reply = call_once(HeadStub, address, "StandBy", request, self._join_token, _CALL_S)
                if reply.placement:
                    self._file.remember(site_map_from_json(reply.placement))
                self._reply, self._refusal = reply, None

    def _take_charge(self, coordinator: "CoordinatorServer", charge: int) -> None:
        began, raw = time.monotonic(), coordinator.read_placement()
        stored = SharedPlacement.FromString(raw)
        if stored.json:
            site_map = site_map_from_json(stored.json)
            if self._is_head:
                check_follows(self._plan, stored.plan, site_map)
        elif coordinator.cluster_id():
            # A catalog that has just moved here has it in the head's data folder.
            site_map = self.recalled()
        else:
            # If etcd has lost both, that may have missed repairs, and the nodes' folders know better.
            site_map = self.first_site_map()
        with self._lock:
            if not self._is_head and stored.HasField("plan"):
                self._plan = stored.plan
            self._planner = Planner(cluster_of(self._plan), site_map, self, Clock())
            if lineup := coordinator.lineup():
                self._planner.follow(lineup)
            self._stored, self._stored_bytes, self._checked_at = None, raw, began
            self._refusal, self._charge = None, charge

    def _store(self, site_map: SiteMap) -> str:
        """A data folder's copy tells the next start the numbers of shards and replicas."""
        assert self.coordinator is not None
        latest, began = (self._plan, site_map), time.monotonic()
        try:
            if latest != self._stored:
                json = site_map_to_json(site_map) if site_map.present.places else ""
                raw, self._stored = SharedPlacement(plan=latest[0], json=json).SerializeToString(), None
                self.coordinator.write_placement(raw)
                self._stored, self._stored_bytes, self._checked_at = latest, raw, began
            elif began > self._checked_at + _CHECK_S:
                if self.coordinator.read_placement() != self._stored_bytes:
                    self._stored = None
                    raise Unavailable("another coordinator has placed the replicas")
                self._checked_at = began
        except Error as error:
            self._checked_at = -math.inf
            return str(error)
        super()._store(site_map)
        return ""

    def _standby_hosts(self) -> list[str]:
        with self._lock:
            return self._recent_standbys()

    def _recent_standbys(self) -> list[str]:
        return sorted(host for host, at in self._standbys.items() if time.monotonic() < at + SILENT_SECONDS)

    def _join_port_in_charge(self) -> str:
        address = self.coordinator.in_charge if self.coordinator else ""
        return address and join_address(split_address(address)[0], self._cluster.join_port)

    def _leads(self) -> bool:
        return self.coordinator is not None and 0 != self._charge == self.coordinator.charge

    def _has_just_checked(self) -> bool:
        return time.monotonic() < self._checked_at + _SURE_S

    def is_sure(self) -> bool:
        """Whether this coordinator is still in charge, and not about to be restarted for more replicas."""
        return self._has_just_checked() and self._plan.standby.replicas == self._cluster.replicas

    def all_in_step(self) -> bool:
        return self.is_sure() and super().all_in_step()

    def _orders_for(self, report: NodeReport) -> NodeOrders:
        if not self._leads():
            return NodeOrders(from_standby=True, coordinators=filter(None, [self._join_port_in_charge()]))
        orders = super()._orders_for(report)
        hosts = [self._node.advertise, *self._recent_standbys()]
        orders.coordinators.extend(join_address(host, self._cluster.join_port) for host in hosts)
        orders.standby.CopyFrom(self._plan.standby)
        orders.in_doubt = not self._has_just_checked()
        return orders

    def StandBy(self, request: StandByRequest, _context: Any) -> StandByReply:
        with self._lock:
            if not self._leads():
                raise Unavailable(f"{self._node.advertise} is not in charge")
            if request.HasField("plan") and request.plan != self._plan:
                self._adopt(request.plan, request.host)
            self._standbys[request.host] = time.monotonic()
            return StandByReply(
                in_step=self.all_in_step() and not self._planner.roster.obstacles(),
                placement=SharedPlacement.FromString(self._stored_bytes).json,
            )

    def Dismiss(self, request: DismissRequest, context: Any) -> DismissReply:
        after_reply(context, self._leave)
        return DismissReply()

    def _adopt(self, plan: Plan, host: str) -> None:
        if self._is_head:
            raise InvalidArgument(f"this cluster has a head, at {self._node.advertise}, with other options")
        check_follows(plan, self._plan, self.site_map)
        log.info("the head at %s has other options: passing them on to the nodes", host)
        self._plan, self._planner = plan, Planner(cluster_of(plan), self.site_map, self, Clock())

    def first_site_map(self) -> SiteMap:
        """The coordinator cannot wait for the places, since it is the one to read them from etcd."""
        recalled = self.recalled()
        return SiteMap(EpochPlaces(recalled.present.formation), sizes=recalled.sizes)

    def refusal(self) -> Error | None:
        return self._refusal or super().refusal()

    def obstacles(self) -> dict[int, str] | None:
        return super().obstacles() if self._leads() else None if self._reply is None else {}

    def knows_who_is_in_charge(self) -> bool:
        return self._leads() or self._reply is not None

    def is_reported_in_step(self) -> bool:
        return self.all_in_step() if self._leads() else self._reply is not None and self._reply.in_step

    def other_coordinators(self) -> list[str]:
        with self._lock:
            hosts = {*self._recent_standbys(), *(node.site.host for node in self.site_map.nodes)}
        return [join_address(host, self._cluster.join_port) for host in hosts - {self._node.advertise}]

    def nodes(self) -> dict[str, list[str]] | None:
        if self.coordinator and not self.coordinator.charge:
            raise Unavailable("another coordinator has just taken charge")
        return super().nodes() if self._leads() else None
