"""Where replicas go: never two of a shard on one node, apart if that can be helped, and then evenly."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from embedps_server.launch.sites import Site


class Seating:
    """Each seat's node, as far as it has one."""

    def __init__(self, shards: int, replicas: int, sites: Iterable[Site]) -> None:
        self._shards, self._seats = shards, shards * replicas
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

    def furthest(self, seat: int, nodes: Iterable[Site]) -> list[Site]:
        """Those that may take it, and share a zone, or else a machine, with the fewest of its peers."""
        others = self._others(seat)
        shared = {
            site: (
                sum(other.zone == site.zone != "" for other in others),
                sum(other.host == site.host for other in others),
            )
            for site in nodes
            if self.may_take(seat, site)
        }
        least = min(shared.values(), default=None)
        return [site for site in shared if shared[site] == least]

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
        return min(self.furthest(seat, nodes), key=lambda site: self.load[site.identity])

    def _even_out(self, seat: int, nodes: Sequence[Site]) -> bool:
        site = self._least_loaded(seat, nodes)
        if moves := self.load[site.identity] + 1 < self.load[self.sites[seat].identity]:
            self.give(seat, site)
        return moves
