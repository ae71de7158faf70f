"""Which replica moves to another node next, and what becomes of the one that is moving. It does no I/O."""

import logging
import math
from dataclasses import replace

from embedps._core.clock import Clock
from embedps._core.errors import Unavailable
from embedps.v1.storage_pb2 import Move
from embedps_server.launch.advice import Advice, Patience
from embedps_server.launch.nodes.attendance import AWAY_SECONDS, SILENT_SECONDS, Attendance
from embedps_server.launch.nodes.membership import closed_nodes, open_sites
from embedps_server.launch.nodes.node_ports import NodePorts
from embedps_server.launch.nodes.replica_roster import Replication
from embedps_server.launch.nodes.spreading import Seating
from embedps_server.launch.posts import plain_name
from embedps_server.launch.site_map import Arrival, SiteMap

log = logging.getLogger("embedps")

# For how long a node gets no further replica, after one could not start or had no room there.
_SHUNNED_SECONDS = 30.0
# For how long one request to rebalance holds.
_REBALANCE_SECONDS = 3.0


class Moves:
    def __init__(self, replication: Replication, clock: Clock) -> None:
        self._replication, self._clock, self._patience = replication, clock, Patience(clock)
        # Why replicas that are to move do not.
        self.problem = ""
        # The replica's name, and the identities of the two nodes.
        self.under_way: tuple[str, str, str] | None = None
        # By identity, until when, and why.
        self._shunned: dict[str, tuple[float, str]] = {}
        self._rebalances_until = -math.inf
        self._done_since: float | None = None

    def rebalance(self) -> None:
        self._rebalances_until = self._clock.monotonic() + _REBALANCE_SECONDS

    def next(self, site_map: SiteMap, attendance: Attendance) -> Advice:
        """While none is under way."""
        self._done_since, self.problem, now = None, "", self._clock.monotonic()
        self._patience.renew()
        self._shunned = {node: shun for node, shun in self._shunned.items() if now < shun[0]}
        present, closed = site_map.present, closed_nodes(site_map)
        seating, up = Seating(present.formation, present.sites), {each.site for each in attendance.up()}
        takers = [site for site in open_sites(site_map, attendance) if site.identity not in self._shunned]
        why_not = next((why for _, why in self._shunned.values()), "")
        for seat, site in enumerate(present.sites):
            if site.identity not in closed:
                continue
            name = plain_name(present.name_of(seat))
            if site not in up and not self._replication.can_do_without(seat):
                self.problem = f"{site.host} is away, and {name} has no other copy"
            elif target := seating.best_for(seat, takers):
                return Advice(new_move=(seat, target.identity))
            else:
                self.problem = why_not or f"no node that is up may take {name}"
        if now < self._rebalances_until:
            if move := seating.evening_move(takers):
                return Advice(new_move=(move[0], move[1].identity))
            self.problem, self._rebalances_until = self.problem or why_not, -math.inf
        return Advice()

    def follow(
        self, move: Move, site_map: SiteMap, attendance: Attendance, ports: NodePorts
    ) -> tuple[SiteMap, Advice]:
        present = site_map.present
        seat = present.seat_of(move)
        if present.sites[seat].identity == move.node:
            return replace(site_map, arrival=None), Advice(ends_move=move)
        self.under_way = plain_name(present.name_of(seat)), present.sites[seat].identity, move.node
        try:
            arrival = self._arrival(seat, move.node, site_map, attendance, ports)
        except Unavailable as error:
            return replace(site_map, arrival=None), self._give_up(move, str(error))
        site_map = replace(site_map, arrival=arrival)
        if move.stage == Move.DONE and arrival and self._has_reported_its_life(arrival, attendance):
            source, target = present.sites[seat].host, arrival.place.site.host
            log.info("%s has moved from %s to %s", present.name_of(seat), source, target)
            places = (*present.places[:seat], arrival.place, *present.places[seat + 1 :])
            return replace(site_map, present=replace(present, places=places), arrival=None), Advice(
                ends_move=move
            )
        if attendance.silence_of(move.node) >= AWAY_SECONDS:
            return site_map, self._give_up(move, "the node that it was moving to is away")
        if arrival is None:
            return site_map, Advice()
        is_source_away = attendance.silence_of(present.sites[seat].identity) >= AWAY_SECONDS
        if is_source_away and not self._replication.can_do_without(seat):
            return site_map, self._give_up(move, f"{present.sites[seat].host} is away")
        if move.stage == Move.COPYING and (lack := self._replication.lack_of_room(arrival)):
            return site_map, self._give_up(move, lack)
        self.problem = attendance.process_on(move.node, present.formation.epoch, seat).problem
        is_failing = self._patience.has_run_out(self.problem)
        return site_map, self._give_up(move, self.problem) if is_failing else Advice()

    def _arrival(
        self, seat: int, node: str, site_map: SiteMap, attendance: Attendance, ports: NodePorts
    ) -> Arrival | None:
        """None until the node has been heard."""
        arrival, heard = site_map.arrival, attendance.last_of(node)
        if arrival and (arrival.seat, arrival.place.site.identity) == (seat, node):
            return Arrival(seat, replace(arrival.place, site=heard.site)) if heard else arrival
        return Arrival(seat, ports.new_place(site_map.present.formation, seat, heard.site)) if heard else None

    def _has_reported_its_life(self, arrival: Arrival, attendance: Attendance) -> bool:
        """By a report from before it caught up, the roster would give the seat back to the old folder."""
        self._done_since = self._clock.monotonic() if self._done_since is None else self._done_since
        heard = attendance.last_of(arrival.place.site.identity)
        folder = heard.folders.get(arrival.seat) if heard else None
        if folder and folder.has_rows and folder.life == self._replication.life_in_step(arrival.seat):
            return True
        return self._clock.monotonic() - self._done_since >= SILENT_SECONDS

    def _give_up(self, move: Move, why: str) -> Advice:
        if move.stage != Move.COPYING:
            return Advice()
        if move.node not in self._shunned:
            log.warning("giving up the move of replica %d of shard %d: %s", move.replica, move.shard, why)
        self._shunned[move.node] = self._clock.monotonic() + _SHUNNED_SECONDS, why
        self.problem = why
        return Advice(ends_move=move)
