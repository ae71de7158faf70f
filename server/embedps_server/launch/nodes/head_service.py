"""The head's join port, which the coordinator's process serves."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedps._core.clock import Clock
from embedps._core.errors import Error, InvalidArgument, Unavailable
from embedps.v1 import nodes_pb2
from embedps.v1.admin_pb2 import NodeList
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps.v1.storage_pb2 import Catalog, Move
from embedps_server.config import Listener, Security
from embedps_server.coordinator.catalog import read_catalog
from embedps_server.launch.advice import Advice, advise
from embedps_server.launch.nodes.arrival_room import ArrivalRoom
from embedps_server.launch.nodes.draining import node_list
from embedps_server.launch.nodes.orders import plan_of
from embedps_server.launch.nodes.planner import Planner
from embedps_server.launch.nodes.wholeness import Wholeness
from embedps_server.launch.polling import Polling
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.launch.site_map import Arrival, SiteMap, site_map_at_start
from embedps_server.launch.site_map_file import SiteMapFile, recall_site_map
from embedps_server.lineup import lineup_of
from embedps_server.machine.addresses import join_address
from embedps_server.machine.disk import Disk
from embedps_server.rpc.hosting import Host

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer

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
        # Guards the plan and the planner.
        self._lock = threading.Lock()
        self._plan, self._file = plan_of(cluster, node), SiteMapFile(node.data_dir)
        self._planner = Planner(cluster, self.recalled(), self, Clock())
        # What the catalog said before there was a coordinator to ask.
        catalog = self._read_catalog()
        self._first_lineup = lineup_of(catalog) if catalog else None
        self._first_cluster = catalog.latest.cluster if catalog else 0
        # Why the last step could not store the site map.
        self._unstored = ""
        self._room = ArrivalRoom(cluster.port, node)
        try:
            self._step()
            self._host = Host(Listener(node.host, cluster.join_port), Security(join_token))
            self._host.start([(nodes_pb2.DESCRIPTOR.services_by_name["Head"], self)])
        except BaseException:
            self._room.stop()
            raise
        self._polling, self._wholeness = Polling(self._step), Wholeness(lambda: self.coordinator)

    def recalled(self) -> SiteMap:
        """What a head would start with now."""
        cluster = self._cluster
        return site_map_at_start(recall_site_map(self._node.data_dir), cluster.shards, cluster.replicas)

    def _read_catalog(self) -> Catalog | None:
        return read_catalog(Disk(), Path(self._node.data_dir, COORDINATOR))

    def is_sure(self) -> bool:
        return self.coordinator is not None

    def cluster_id(self) -> int:
        return self.coordinator.cluster_id() if self.coordinator else self._first_cluster

    def life_in_step(self, seat: int) -> int | None:
        return self.coordinator.life_in_step(seat) if self.coordinator else None

    def can_do_without(self, seat: int) -> bool:
        return self.coordinator is not None and self.coordinator.can_do_without(seat)

    def all_in_step(self) -> bool:
        return self.coordinator is not None and self.coordinator.all_in_step()

    def is_whole(self) -> bool:
        return self._wholeness.was_seen_under(self._planner.lineup)

    def lack_of_room(self, arrival: Arrival) -> str | None:
        return self._room.lack(arrival)

    def _step(self) -> None:
        coordinator, advice = self.coordinator, Advice()
        lineup = coordinator.lineup() if coordinator else self._first_lineup
        with self._lock:
            planner = self._planner
            if lineup:
                advice = planner.follow(lineup)
            else:
                planner.do_without_catalog()
            site_map, is_confused = planner.site_map, planner.confusion is not None
        self._unstored = self._store(site_map)
        self._room.follow(site_map)
        is_moved = lineup and lineup.move and lineup.move.stage == Move.DONE
        if site_map.arrival and not is_moved and self.lack_of_room(site_map.arrival) != "":
            # The primary starts to copy once the coordinator has the address.
            site_map = replace(site_map, arrival=None)
        if coordinator and is_confused:
            coordinator.relocate((), site_map.present.formation.epoch)
        elif coordinator:
            advise(coordinator, self._cluster.port, site_map, advice, self._unstored)

    def _store(self, site_map: SiteMap) -> str:
        """Returns why it could not, if so."""
        return self._file.remember(site_map, bool(self.cluster_id())) if site_map.present.places else ""

    def Report(self, report: NodeReport, _context: Any) -> NodeOrders:
        if not (report.identity and report.host and report.start):
            raise InvalidArgument("a node's report needs an identity, a host and a start")
        if report.tls != (self._node.cert_file is not None):
            raise InvalidArgument(
                f"TLS must be on for all nodes or none; {report.host} differs from the head"
            )
        if report.ports and min(report.ports) <= self._cluster.port:
            raise InvalidArgument(f"--ports must come after the coordinator's, which is {self._cluster.port}")
        if report.settings != self._plan.settings:
            for process in report.processes:
                process.has_started = False
        if self._cluster.durability == "none":
            # The rows are in memory, so an empty folder says nothing.
            del report.empty[:]
        with self._lock:
            return self._orders_for(report)

    def _orders_for(self, report: NodeReport) -> NodeOrders:
        if self._planner.roster.is_copy(report):
            return NodeOrders(is_copy=True)
        if (orders := self._planner.hear(report)) is None:
            return NodeOrders()
        orders.settings.CopyFrom(self._plan.settings)
        return orders

    def StandBy(self, request: nodes_pb2.StandByRequest, _context: Any) -> nodes_pb2.StandByReply:
        raise Unavailable(_NO_STANDBYS)

    def Dismiss(self, request: nodes_pb2.DismissRequest, context: Any) -> nodes_pb2.DismissReply:
        raise Unavailable(_NO_STANDBYS)

    @property
    def site_map(self) -> SiteMap:
        return self._planner.site_map

    def first_site_map(self) -> SiteMap | None:
        """For the coordinator to start with. None while a new cluster waits for its nodes."""
        return self.site_map if self.site_map.present.places else None

    def refusal(self) -> Error | None:
        """Why the cluster cannot start as it was asked to."""
        with self._lock:
            planner, roster = self._planner, self._planner.roster
            return (
                planner.confusion
                or planner.sign_of_old_catalog()
                or (None if roster.sites else roster.conflict)
            )

    def obstacles(self) -> dict[int, str] | None:
        with self._lock:
            roster = self._planner.roster
            return roster.obstacles() if roster.sites else None

    def knows_who_is_in_charge(self) -> bool:
        return True

    def is_reported_in_step(self) -> bool:
        """As `all_in_step`, on the word of whichever coordinator is in charge."""
        return self.all_in_step()

    def other_coordinators(self) -> list[str]:
        """The join ports where there may be one."""
        return []

    def nodes(self) -> dict[str, list[str]] | None:
        """By the address of each node's own service, its present replicas. None until they have reported."""
        with self._lock:
            planner, roster = self._planner, self._planner.roster
            if not (roster.has_heard_all() and planner.knows_who_is_up()):
                return None
            name_of = planner.site_map.present.name_of
            heard = filter(None, (roster.last_of(node.site.identity) for node in planner.site_map.nodes))
            return {
                join_address(each.site.host, each.report.port): [
                    *map(name_of, roster.seats_of(each.site.identity))
                ]
                for each in heard
            }

    def hear_again(self) -> None:
        """So that an operator's change goes by the nodes that are up now."""
        began = time.monotonic()
        while True:
            with self._lock:
                if self._planner.roster.has_heard_since(began):
                    return
            time.sleep(0.05)

    def manage(self, change: Callable[[Planner], None] | None = None) -> NodeList:
        """Makes an operator's change to the nodes, and returns them once that is stored."""
        self.catch_up()
        while self.nodes() is None:
            time.sleep(0.05)
        if change:
            with self._lock:
                change(self._planner)
            if not self._polling.catch_up() or self._unstored:
                raise Unavailable(
                    f"it is begun, but a restart would forget it: {self._unstored or 'it is not stored yet'}"
                )
        with self._lock:
            return node_list(self._planner)

    def catch_up(self) -> None:
        """With a scaling that has only just returned."""
        self._polling.catch_up()

    def stop(self) -> None:
        if self.is_sure():
            self.catch_up()
        self._polling.stop()
        self._wholeness.stop()
        self._room.stop()
        self._host.stop()
