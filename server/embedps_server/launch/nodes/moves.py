"""Which replica moves to another node next, and what becomes of the one that is moving. It does no I/O."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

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
from embedps_server.launch.sites import Site

log = logging.getLogger("embedps")

# Until a move that was given up is tried again.
_PAUSE_SECONDS = 30.0
# For how long one request to rebalance holds.
_REBALANCE_SECONDS = 3.0


class _Setback(NamedTuple):
    at: float
    cause: str


def _last_cause(*setbacks: Mapping[Any, _Setback]) -> str:
    return max((each for some in setbacks for each in some.values()), default=_Setback(0, "")).cause


class Moves:
    def __init__(self, replication: Replication, clock: Clock) -> None:
        self._replication, self._clock, self._patience = replication, clock, Patience(clock)
        # Why replicas that are to move do not.
        self.problem = ""
        # The replica's name, and the identities of the two nodes.
        self.under_way: tuple[str, str, str] | None = None
        # By identity, nodes that get no replica for a while.
        self._shunned: dict[str, _Setback] = {}
        # By seat and identity, where there was no room. That node may have enough for another seat.
        self.refusals: dict[tuple[int, str], _Setback] = {}
        self._asked_at, self._rebalances = -math.inf, False
        self._done_since: float | None = None

    def rebalance(self) -> None:
        now = self._clock.monotonic()
        if now >= self._asked_at + _REBALANCE_SECONDS:
            # A new command, before which room may have been made.
            self.refusals.clear()
        self._asked_at, self._rebalances = now, True

    def next(self, site_map: SiteMap, attendance: Attendance) -> Advice:
        """While none is under way."""
        self._done_since, self.problem, now = None, "", self._clock.monotonic()
        self._patience.renew()
        self._shunned = {node: shun for node, shun in self._shunned.items() if now < shun.at + _PAUSE_SECONDS}
        seating = Seating(site_map.present.formation, site_map.present.sites)
        takers = [site for site in open_sites(site_map, attendance) if site.identity not in self._shunned]
        move = self._draining_move(site_map, attendance, seating, takers)
        if move is None and now < self._asked_at + _REBALANCE_SECONDS:
            move = seating.evening_move(takers, self.refusals) if self._rebalances else None
            if move is None:
                self.problem = self.problem or _last_cause(self._shunned, self.refusals)
                self._rebalances = False
        if move is None:
            return Advice()
        self.refusals.pop((move[0], move[1].identity), None)
        return Advice(new_move=(move[0], move[1].identity))

    def _draining_move(
        self, site_map: SiteMap, attendance: Attendance, seating: Seating, takers: Sequence[Site]
    ) -> tuple[int, Site] | None:
        """One that has not been refused, or else the one that was refused longest ago."""
        present, closed = site_map.present, closed_nodes(site_map)
        up = {each.site for each in attendance.up()}
        again = []
        for seat, site in enumerate(present.sites):
            if site.identity not in closed:
                continue
            name = plain_name(present.name_of(seat))
            if site not in up and not self._replication.can_do_without(seat):
                self.problem = f"{site.host} is away, and {name} has no other copy"
                continue
            refused = {each: last for each in takers if (last := self.refusals.get((seat, each.identity)))}
            if target := seating.best_for(seat, [each for each in takers if each not in refused]):
                return seat, target
            again += [(last.at, seat, each) for each, last in refused.items() if seating.may_take(seat, each)]
            self.problem = _last_cause(self._shunned, refused) or f"no node that is up may take {name}"
        if again and min(again)[0] + _PAUSE_SECONDS <= self._clock.monotonic():
            return min(again)[1:]
        return None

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
            return site_map, self._give_up(move, lack, refused=seat)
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

    def _give_up(self, move: Move, why: str, refused: int | None = None) -> Advice:
        """With `refused`, the node lacks only the room for that seat."""
        if move.stage != Move.COPYING:
            return Advice()
        if move.node not in self._shunned and (refused, move.node) not in self.refusals:
            log.warning("giving up the move of replica %d of shard %d: %s", move.replica, move.shard, why)
        setback, self.problem = _Setback(self._clock.monotonic(), why), why
        if refused is None:
            self._shunned[move.node] = setback
        else:
            self.refusals[refused, move.node] = setback
        return Advice(ends_move=move)
