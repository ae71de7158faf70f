"""The join port of a coordinator whose catalog is in etcd: the head's, or a joined node's.

The one in charge gives the orders, and keeps the placement in etcd. The others send nodes on to it.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from embedps._core.errors import Error, InvalidArgument, Unavailable
from embedps.v1.nodes_pb2 import (
    DismissReply,
    DismissRequest,
    NodeOrders,
    NodeReport,
    Placement,
    Plan,
    StandByReply,
    StandByRequest,
)
from embedps.v1.nodes_pb2_grpc import HeadStub
from embedps_server.config import ShardAddress
from embedps_server.launch.nodes.attendance import REPORT_SECONDS, SILENT_SECONDS
from embedps_server.launch.nodes.calls import call_once
from embedps_server.launch.nodes.head_service import HeadService
from embedps_server.launch.nodes.orders import check_follows, cluster_of
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.sites import recall_placement, shard_addresses, sites_from_json, sites_to_json
from embedps_server.machine.addresses import join_address, split_address
from embedps_server.rpc.hosting import after_reply

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer

log = logging.getLogger("embedps")

_POLL_S = 0.05
_CHECK_S = 2.0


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
        # `CoordinatorServer.charge`, once the roster is the one in etcd.
        self._charge = 0
        # What etcd holds, and when it last answered. None if it did not.
        self._stored = Placement()
        self._checked_at: float | None = None
        # By host, when a standby last called. The lock guards it.
        self._standbys: dict[str, float] = {}
        # The last answer of the one in charge.
        self._reply: StandByReply | None = None
        self._refusal: InvalidArgument | None = None
        self._stopped = threading.Event()
        super().__init__(cluster, node, join_token, leave)
        threading.Thread(target=self._run, name="embedps-head", daemon=True).start()

    def _run(self) -> None:
        # Off the reports' path: a call to an etcd that is away takes seconds to fail.
        while not self._stopped.wait(_POLL_S):
            try:
                if coordinator := self.coordinator:
                    self._step(coordinator)
            except Error as error:
                self._checked_at = None
                if isinstance(error, InvalidArgument) and str(error) != str(self._refusal):
                    log.error("%s", error)
                    self._refusal = error
                self._stopped.wait(REPORT_SECONDS)

    def _step(self, coordinator: "CoordinatorServer") -> None:
        if (charge := coordinator.charge) != self._charge:
            self._charge = 0
        if not charge:
            self._stand_by()
        elif not self._charge:
            self._take_charge(coordinator, charge)
        else:
            coordinator.standbys = [join_address(host, self._cluster.port) for host in self._standby_hosts()]
            self._store(coordinator)

    def _stand_by(self) -> None:
        if address := self._join_port_in_charge():
            request = StandByRequest(host=self._node.advertise, plan=self._plan if self._is_head else None)
            self._reply = call_once(HeadStub, address, "StandBy", request, self._join_token, _CHECK_S)
            self._refusal = None
            self._stopped.wait(REPORT_SECONDS)

    def _take_charge(self, coordinator: "CoordinatorServer", charge: int) -> None:
        stored = Placement.FromString(coordinator.read_placement())
        placement = sites_from_json(stored.sites or "[]")
        # A catalog that has just moved here has it in the head's data folder. If etcd has lost both, that
        # may have missed repairs, and the nodes' folders know better.
        if not stored.sites and coordinator.cluster_id():
            placement = recall_placement(self._node.data_dir)
        if self._is_head and stored.sites:
            check_follows(self._plan, stored.plan)
        with self._lock:
            if not self._is_head and stored.HasField("plan"):
                self._plan = stored.plan
            self._roster = self._roster_from(cluster_of(self._plan), *placement)
            self._relocate()
            self._stored, self._checked_at, self._refusal = stored, time.monotonic(), None
            self._charge = charge

    def _store(self, coordinator: "CoordinatorServer") -> None:
        with self._lock:
            plan, sites = self._plan, self._roster.sites
        latest = Placement(plan=plan, sites=sites_to_json(sites, self._cluster.shards) if sites else "")
        if latest != self._stored:
            coordinator.write_placement(latest.SerializeToString())
            self._stored = latest
        elif self._checked_at is None or time.monotonic() > self._checked_at + _CHECK_S:
            coordinator.read_placement()
        else:
            return
        self._checked_at = time.monotonic()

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

    def is_sure(self) -> bool:
        """Whether this coordinator is still in charge, and knows of every seat."""
        return self._checked_at is not None and self._plan.settings.replicas == self._cluster.replicas

    def all_in_step(self) -> bool:
        return self.is_sure() and super().all_in_step()

    def _orders_for(self, report: NodeReport) -> NodeOrders:
        if not self._leads():
            return NodeOrders(from_standby=True, coordinators=filter(None, [self._join_port_in_charge()]))
        orders = super()._orders_for(report)
        hosts = [self._node.advertise, *self._recent_standbys()]
        orders.coordinators.extend(join_address(host, self._cluster.join_port) for host in hosts)
        orders.standby.CopyFrom(self._plan.standby)
        orders.in_doubt = self._checked_at is None
        return orders

    def _remember(self) -> None:
        """The head's data folder tells the next `psctl up` the numbers of shards and replicas."""
        if self._is_head:
            super()._remember()

    def StandBy(self, request: StandByRequest, _context: Any) -> StandByReply:
        with self._lock:
            if not self._leads():
                raise Unavailable(f"{self._node.advertise} is not in charge")
            if request.HasField("plan") and request.plan != self._plan:
                self._adopt(request.plan, request.host)
            self._standbys[request.host] = time.monotonic()
            return StandByReply(in_step=self.all_in_step() and not self._roster.obstacles())

    def Dismiss(self, request: DismissRequest, context: Any) -> DismissReply:
        after_reply(context, self._leave)
        return DismissReply()

    def _adopt(self, plan: Plan, host: str) -> None:
        if self._is_head:
            raise InvalidArgument(f"this cluster has a head, at {self._node.advertise}, with other options")
        check_follows(plan, self._plan)
        log.info("the head at %s has other options: passing them on to the nodes", host)
        self._plan = plan
        self._roster = self._roster_from(cluster_of(plan), self._roster.sites, self._cluster.shards)

    def addresses(self) -> tuple[ShardAddress, ...]:
        """The coordinator cannot wait for them, since it is the one to read them from etcd."""
        return shard_addresses([], self._cluster)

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
            hosts = {*self._recent_standbys(), *(report.host for report in self._roster.reports())}
        return [join_address(host, self._cluster.join_port) for host in hosts - {self._node.advertise}]

    def nodes(self) -> dict[str, list[int]] | None:
        if self.coordinator and not self.coordinator.charge:
            raise Unavailable("another coordinator has just taken charge")
        return super().nodes() if self._leads() else None

    def stop(self) -> None:
        self._stopped.set()
        super().stop()
