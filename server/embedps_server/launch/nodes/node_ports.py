"""Ports for the replicas that get a place on a joined node. It does no I/O."""

import logging
from collections.abc import Sequence

from embedps._core.errors import Unavailable
from embedps_server.launch.nodes.attendance import Attendance
from embedps_server.launch.ports import ANY_OFFSET, Ports
from embedps_server.launch.settings import ClusterSettings
from embedps_server.launch.site_map import EpochPlaces, Place, SiteMap
from embedps_server.launch.sites import Site
from embedps_server.lineup import Formation

log = logging.getLogger("embedps")


class NodePorts:
    def __init__(self, cluster: ClusterSettings, site_map: SiteMap, attendance: Attendance) -> None:
        self._port, self._attendance = cluster.port, attendance
        self._ports = Ports(cluster, site_map.offsets(), (each.report.http_port for each in attendance.up()))

    def _allowed(self, site: Site) -> Sequence[int]:
        heard = self._attendance.last_of(site.identity)
        if heard is None or not heard.report.ports:
            return ANY_OFFSET
        return [port - self._port for port in heard.report.ports if port > self._port]

    def _running(self, formation: Formation, seat: int, site: Site) -> int:
        """The offset that the node runs it with, which a head may have forgotten; 0 if that will not do."""
        offset = self._attendance.process_on(site.identity, formation.epoch, seat).post.offset
        return offset if self._ports.claim(offset) else 0

    def new_place(self, formation: Formation, seat: int, site: Site) -> Place:
        offset = self._running(formation, seat, site) or self._ports.take(site.host, self._allowed(site))
        return Place(site, offset)

    def placed(self, epoch: EpochPlaces, sites: Sequence[Site], must_run: bool = False) -> EpochPlaces:
        """A replica keeps its port from node to node, if it may. `must_run` puts that before --ports."""
        had = [place.offset for place in epoch.places]
        offsets = [
            had[seat] if seat < len(had) else self._running(epoch.formation, seat, site)
            for seat, site in enumerate(sites)
        ]
        for seat, site in enumerate(sites):
            if offsets[seat] not in (allowed := self._allowed(site)):
                try:
                    offsets[seat] = self._ports.take(site.host, allowed)
                except Unavailable as error:
                    if not must_run:
                        raise Unavailable(f"{error}: give psctl join more --ports") from None
                    if not offsets[seat] or epoch.places[seat : seat + 1] != (Place(site, offsets[seat]),):
                        log.warning("%s, so %s gets one beyond its --ports", error, epoch.name_of(seat))
                    offsets[seat] = offsets[seat] or self._ports.take(site.host)
        return EpochPlaces(epoch.formation, tuple(map(Place, sites, offsets)))
