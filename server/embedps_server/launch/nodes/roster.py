"""Which node runs which shard, when each has one replica: the one that has its folder. It does no I/O."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from embedps._core.clock import Clock
from embedps._core.errors import InvalidArgument
from embedps_server.launch.nodes.attendance import Attendance, Heard
from embedps_server.launch.sites import Folders, Site, assign_sites, shards_that_stay
from embedps_server.lineup import Formation

log = logging.getLogger("embedps")


class Roster(Attendance):
    def __init__(self, formation: Formation, nodes: int, before: Sequence[Site], clock: Clock) -> None:
        super().__init__(formation, nodes, before, clock)
        # The shards that were given to their sites.
        self._given: set[int] = set()
        # By identity, folders that lay idle while their shard ran elsewhere, until the node has marked them.
        self._outdated: defaultdict[str, set[int]] = defaultdict(set)

    def take_over(self, former: Attendance) -> None:
        super().take_over(former)
        self._given = set(shards_that_stay(self._folders(), self.sites))

    def _folders(self) -> Folders:
        """Those that a shard may run from. An empty one gives way to one with rows."""
        held = {heard.site: heard.held - self._outdated[heard.site.identity] for heard in self.up()}
        empty = {
            heard.site: {index for index in heard.held if self._name(index) in heard.report.empty}
            for heard in self.up()
        }
        with_rows = {index for site in held for index in held[site] - empty[site]}
        return {site: held[site] - (with_rows & empty[site]) for site in held}

    def _place(self, reporter: Heard, is_new: bool) -> None:
        here = reporter.site
        if is_new:
            # Its folders may have been moved meanwhile.
            self._given -= set(self.seats_of(here.identity))
        self._outdated[here.identity] &= reporter.held
        folders = self._folders()
        placed = shards_that_stay(folders, self.sites)
        # Anything else waits for all: a node that is still away may have the folder.
        all_up = self._all_have_come() and (not self.sites or self.has_heard_all())
        if all_up and len(placed) < self._formation.shards:
            takers = {site: held for site, held in folders.items() if held or not self._is_spare(site)}
            try:
                placed = assign_sites(self._formation.shards, takers, self.sites)
            except InvalidArgument as conflict:
                self.conflict = conflict
        if placed:
            self.sites = [placed.get(index) or self.sites[index] for index in range(self._formation.shards)]
            self._given |= set(placed)
        # Only on the word of the shard's own node: by an earlier report, the folder may since have moved.
        self._outdate_others(here, {index for index in folders[here] if placed.get(index) == here})

    def _outdate_others(self, site: Site, shards: set[int]) -> None:
        for heard in self.up():
            if (identity := heard.report.identity) != site.identity:
                for index in sorted((shards & heard.held) - self._outdated[identity]):
                    self._outdated[identity].add(index)
                    name, other = self._name(index), heard.report.host
                    log.warning("%s runs on %s; its other folder, on %s, is outdated", name, site.host, other)

    def outdated_on(self, identity: str) -> list[int]:
        return sorted(self._outdated[identity] - set(self.seats_of(identity)))

    def seats_of(self, identity: str) -> list[int]:
        return [index for index in sorted(self._given) if self.sites[index].identity == identity]

    def neighbours_of(self, identity: str) -> int:
        own = self.seats_of(identity)
        if not own:
            return 0
        # A node may have got the address of one that is away, which makes them no neighbours.
        hosts = ([site.host for site in sites] for sites in (self.sites, self._first_sites))
        return max(len(own), min(each.count(each[own[0]]) for each in hosts))
