"""Where replicas go: never two of a shard on one node, apart if that can be helped, and then evenly."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from embedps_server.launch.sites import Site
from embedps_server.lineup import Formation


class Seating:
    """Each seat's node, as far as it has one."""

    def __init__(self, formation: Formation, sites: Iterable[Site]) -> None:
        self._shards, self._seats = formation.shards, formation.seats
        self.sites = dict(enumerate(sites))
        # By identity.
        self.load = Counter(site.identity for site in self.sites.values())

    def give(self, seat: int, site: Site) -> None:
        if former := self.sites.get(seat):
            self.load[former.identity] -= 1
        self.sites[seat] = site
        self.load[site.identity] += 1

    def _others(self, seat: int) -> list[Site]:
        seats = range(seat % self._shards, self._seats, self._shards)
        return [self.sites[other] for other in seats if other != seat and other in self.sites]

    def may_take(self, seat: int, site: Site) -> bool:
        return all(other.identity != site.identity for other in self._others(seat))

    def _closeness(self, seat: int, site: Site) -> tuple[int, int]:
        others = self._others(seat)
        return sum(each.zone == site.zone != "" for each in others), sum(
            each.host == site.host for each in others
        )

    def furthest(self, seat: int, nodes: Iterable[Site]) -> list[Site]:
        """Those that may take it, and share a zone, or else a machine, with the fewest of its peers."""
        shared = {site: self._closeness(seat, site) for site in nodes if self.may_take(seat, site)}
        least = min(shared.values(), default=None)
        return [site for site in shared if shared[site] == least]

    def best_for(self, seat: int, nodes: Iterable[Site]) -> Site | None:
        return min(self.furthest(seat, nodes), key=lambda site: self.load[site.identity], default=None)

    def evening_move(
        self, nodes: Sequence[Site], barred: Collection[tuple[int, str]] = ()
    ) -> tuple[int, Site] | None:
        """A seat of one of these nodes, and another that has two fewer and is as far from its peers.

        `barred` are seats, each with the identity of a node that cannot take it.
        """
        for seat, source in sorted(
            self.sites.items(), key=lambda item: (-self.load[item[1].identity], -item[0])
        ):
            emptier = [site for site in nodes if self.load[site.identity] + 1 < self.load[source.identity]]
            emptier = [site for site in emptier if (seat, site.identity) not in barred]
            target = self.best_for(seat, emptier) if source in nodes else None
            if target and self._closeness(seat, target) <= self._closeness(seat, source):
                return seat, target
        return None

    def can_fill(self, nodes: Sequence[Site]) -> bool:
        new = Counter(seat % self._shards for seat in range(self._seats) if seat not in self.sites)
        firsts = {seat % self._shards: seat for seat in range(self._seats) if seat not in self.sites}
        return all(sum(self.may_take(firsts[shard], site) for site in nodes) >= new[shard] for shard in new)

    def fill(self, holders: Sequence[Mapping[Site, Collection[int]]], nodes: Sequence[Site]) -> list[Site]:
        """Give every seat that has none a node. `holders` say which have a claim, the strongest first."""
        for held in holders:
            claims = Counter(seat for seats in held.values() for seat in seats)
            # A seat with one claim goes first: another of its shard could take that node from it.
            ordered = sorted((claims[seat], seat, site) for site in held for seat in held[site])
            for _, seat, site in ordered:
                if seat not in self.sites and self.may_take(seat, site):
                    self.give(seat, site)
        new, ring = [seat for seat in range(self._seats) if seat not in self.sites], sorted(nodes)
        for seat in new:
            # Going on round the ring from the replica before, the last seats do not all fall to one node.
            before = self.sites.get(seat - self._shards)
            turn = ring.index(before) if before in ring else 0
            self.give(seat, self._least_loaded(seat, ring[turn:] + ring[:turn]))
        while sum(self._even_out(seat, ring) for seat in new if seat >= self._shards):
            pass
        return [self.sites[seat] for seat in range(self._seats)]

    def _least_loaded(self, seat: int, nodes: Sequence[Site]) -> Site:
        site = self.best_for(seat, nodes)
        assert site is not None
        return site

    def _even_out(self, seat: int, nodes: Sequence[Site]) -> bool:
        site = self._least_loaded(seat, nodes)
        if moves := self.load[site.identity] + 1 < self.load[self.sites[seat].identity]:
            self.give(seat, site)
        return moves
