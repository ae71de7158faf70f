"""Which node runs which replica, once a shard has had several. It does no I/O.

A replica heals from its primary, so a seat stays with its node whatever folder that has, unless another
node has one that the shard needs. Otherwise it goes to another only while its node is away.
"""

import enum
import logging
import math
from collections.abc import Sequence
from typing import Protocol

from embedps._core.clock import Clock
from embedps_server.launch.nodes.attendance import AWAY_SECONDS, Attendance, Heard
from embedps_server.launch.nodes.spreading import Seating
from embedps_server.launch.shard_folders import is_ours
from embedps_server.launch.site_map import Arrival
from embedps_server.launch.sites import Site
from embedps_server.lineup import Formation

log = logging.getLogger("embedps")


class Replication(Protocol):
    """What the head knows of the replicas; see `CoordinatorServer` and `ArrivalRoom`."""

    def is_sure(self) -> bool:
        """False if another may be in charge. Nothing moves or is deleted then."""

    def cluster_id(self) -> int: ...

    def life_in_step(self, seat: int) -> int | None: ...

    def can_do_without(self, seat: int) -> bool: ...

    def all_in_step(self) -> bool: ...

    def is_whole(self) -> bool: ...

    def lack_of_room(self, arrival: Arrival) -> str | None: ...


class _Claim(enum.IntEnum):
    """What a node's folder is worth to a seat."""

    NOTHING = 0
    ROWS = 1
    IN_STEP = 2


class ReplicaRoster(Attendance):
    def __init__(
        self,
        formation: Formation,
        nodes: int,
        before: Sequence[Site],
        clock: Clock,
        replication: Replication,
        repair_after: float,
    ) -> None:
        super().__init__(formation, nodes, before, clock)
        self._replication, self._repair_after = replication, repair_after
        # How many seats a node has the memory for: its share once another node is lost.
        others = max(nodes - 1, len({site.identity for site in before}) - 1, 1)
        share = min(formation.shards, math.ceil(formation.seats / others))
        self._room = share if formation.replicas > 1 else 0
        # By identity, the seat that the node is being filled for.
        self._repairs: dict[str, int] = {}

    def _place(self, reporter: Heard, is_new: bool) -> None:
        up = {heard.report.identity: heard for heard in self.up()}
        sites = [up[site.identity].site if site.identity in up else site for site in self.sites]
        seating = Seating(self._formation, sites)
        if self._replication.is_sure():
            can_do_without = self._replication.can_do_without
            self._repairs = {node: seat for node, seat in self._repairs.items() if can_do_without(seat)}
            for seat in range(len(sites)):
                if seat != self.moving:
                    self._reconsider(seating, seat, up)
                elif self.abandoned_for:
                    self._reconsider(
                        seating, seat, {n: each for n, each in up.items() if n != self.abandoned_for}
                    )
        # Seats that there are come first: a new one could take the node that has another's folder.
        is_settled = not sites or (
            not self.is_scaling
            and self.has_heard_all()
            and all(each.identity in up for each in seating.sites.values())
        )
        if len(sites) < self._formation.seats and is_settled and self._all_have_come():
            running = {heard.site: heard.processes.keys() for heard in up.values()}
            takers = [site for site in running if site.identity not in self.closed]
            if seating.can_fill(takers):
                seating.fill([running, {heard.site: heard.held for heard in up.values()}], takers)
        self.sites = [seating.sites[seat] for seat in range(len(seating.sites))]

    def _claim(self, heard: Heard | None, seat: int) -> _Claim:
        folder = heard.folders.get(seat) if heard else None
        if folder is None or not folder.has_rows:
            return _Claim.NOTHING
        if (life := self._replication.life_in_step(seat)) is None:
            return _Claim.ROWS
        if life and folder.life == life:
            return _Claim.IN_STEP
        # An operator may yet promote it.
        is_of_use = folder.cluster == self._replication.cluster_id() and not self._replication.can_do_without(
            seat
        )
        return _Claim.ROWS if is_of_use else _Claim.NOTHING

    def _reconsider(self, seating: Seating, seat: int, up: dict[str, Heard]) -> None:
        site = seating.sites[seat]
        seconds = self.silence_of(site.identity)
        if site.identity not in up and seconds < AWAY_SECONDS:
            return
        others = [heard for heard in up.values() if heard.site != site and seating.may_take(seat, heard.site)]
        best = max(
            (heard for heard in others if seat in heard.folders),
            key=lambda heard: self._claim(heard, seat),
            default=None,
        )
        if best and self._claim(best, seat) > self._claim(up.get(site.identity), seat):
            self._move(seating, seat, best.site, "the node there has its rows")
        elif site.identity not in up:
            self._replace(
                seating, seat, seconds, [each for each in others if each.site.identity not in self.closed]
            )

    def _replace(self, seating: Seating, seat: int, seconds: float, up: Sequence[Heard]) -> None:
        if successor := next(
            (heard.site for heard in up if self._succeeds(heard.site, seating.sites[seat])), None
        ):
            self._move(seating, seat, successor, "a new node has the address of its last")
        elif seconds >= self._repair_after and self._replication.can_do_without(seat):
            roomy = (heard.site for heard in up if seating.load[heard.report.identity] < self._room)
            idle = [site for site in seating.furthest(seat, roomy) if site.identity not in self._repairs]
            if site := min(idle, key=lambda site: (seating.load[site.identity], site), default=None):
                self._repairs[site.identity] = seat
                self._move(seating, seat, site, f"its node has been away for {seconds:.0f} s")

    def _succeeds(self, site: Site, away: Site) -> bool:
        """Whether it is that node again, which has lost its identity with its disk."""
        is_known = any(each.identity == site.identity for each in self.sites)
        return site.host == away.host and not is_known and not self._is_spare(site)

    def _move(self, seating: Seating, seat: int, site: Site, cause: str) -> None:
        name, former = self._name(seat), seating.sites[seat].host
        log.warning("%s moves from %s to %s: %s", name, former, site.host, cause)
        seating.give(seat, site)

    def _are_all_in_step(self) -> bool:
        """Whether every replica is in step on the node that has its seat now."""
        return self._replication.all_in_step() and not self.obstacles()

    def seats_of(self, identity: str) -> list[int]:
        return [seat for seat, site in enumerate(self.sites) if site.identity == identity]

    def discarded_on(self, identity: str) -> list[int]:
        """Never a folder that may be another cluster's."""
        cluster, seats = self._replication.cluster_id(), self.seats_of(identity)
        ours = [seat for seat, folder in self._heard[identity].folders.items() if is_ours(folder, cluster)]
        idle = sorted(set(ours).difference(seats))
        return idle if idle and self._replication.is_sure() and self._are_all_in_step() else []

    def neighbours_of(self, identity: str) -> int:
        """With those that it may have to take, for which its tables must have left room."""
        here = self._heard[identity].site
        # A node may have got the address of one that is away, which makes them no neighbours.
        beside = (
            {site.identity for site in sites if site.host == here.host}
            for sites in (self.sites, self._first_sites)
        )
        nodes = {identity, *set.intersection(*beside)}
        return sum(max(self._room, len(self.seats_of(node))) for node in nodes)
