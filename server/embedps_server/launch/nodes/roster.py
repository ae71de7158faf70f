"""What the head knows of its nodes, and the shards that it gives them. It does no I/O."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from embedps._core.clock import Clock
from embedps._core.errors import AlreadyExists, InvalidArgument
from embedps.v1.nodes_pb2 import NodeReport
from embedps_server.launch.settings import shard_name
from embedps_server.launch.sites import Folders, Site, assign_sites, shards_that_stay, waiting_for_its_node

log = logging.getLogger("embedps")

REPORT_SECONDS = 0.5
# A node that has not reported for this long is not up. That takes no shard from it.
SILENT_SECONDS = 3.0


@dataclass(frozen=True)
class _Heard:
    report: NodeReport
    at: float
    # When this start of the node was first heard.
    since: float


def _site_of(report: NodeReport) -> Site:
    return Site(report.host, report.identity, report.on_loopback)


class Roster:
    """Not for several threads at once."""

    def __init__(self, shards: int, nodes: int, before: Sequence[Site], clock: Clock) -> None:
        self._shards, self._nodes, self._clock = shards, nodes, clock
        self._began = clock.monotonic()
        # By shard, where it runs or last ran. Empty until a new cluster's nodes have all come.
        self.sites = list(before) if len(before) == shards else []
        # Why shards cannot be placed, though all nodes are up.
        self.conflict: InvalidArgument | None = None
        self._first_sites = self.sites
        # By identity.
        self._heard: dict[str, _Heard] = {}
        # The shards that were given to their sites.
        self._given: set[int] = set()
        # By identity, folders that lay idle while their shard ran elsewhere, until the node has marked them.
        self._outdated: defaultdict[str, set[int]] = defaultdict(set)
        # By start, when a twin was first refused.
        self._refused: dict[int, float] = {}

    def hear(self, report: NodeReport) -> None:
        self._refuse_a_twin(report)
        self._refused.pop(report.start, None)
        last, now = self._heard.get(report.identity), self._clock.monotonic()
        if last is None or last.report.start != report.start:
            log.info("the node %s has joined", report.host)
            # Its folders may have been moved meanwhile.
            self._given -= set(self.shards_of(report.identity))
            last = None
        self._heard[report.identity] = _Heard(report, now, last.since if last else now)
        self._outdated[report.identity] &= set(report.held)
        self._place(_site_of(report))

    def is_copy(self, report: NodeReport) -> bool:
        """Whether its twin has gone on reporting, which that of a node that has only restarted does not."""
        last, refused = self._heard.get(report.identity), self._refused.get(report.start)
        return last is not None and refused is not None and last.at - refused >= SILENT_SECONDS

    def _refuse_a_twin(self, report: NodeReport) -> None:
        """Of two copies of one data folder, the one that was there first keeps its shards."""
        last = self._heard.get(report.identity)
        if last is None:
            rivals = [site.host for site in self.sites if site.identity == report.identity]
            if not rivals or report.host in rivals or self.has_heard_all():
                return
        elif last.report.start == report.start or not self._is_up(last):
            return
        else:
            rivals = [last.report.host]
        self._refused.setdefault(report.start, self._clock.monotonic())
        raise AlreadyExists(f"this data folder, or a copy of it, was in use on {rivals[0]} a moment ago")

    def _is_up(self, heard: _Heard) -> bool:
        return self._clock.monotonic() - heard.at < SILENT_SECONDS

    def has_heard_all(self) -> bool:
        """Whether every node that is up has had the time to report since the head started."""
        all_came = self.sites and all(site.identity in self._heard for site in self.sites)
        return bool(all_came) or self._clock.monotonic() - self._began >= SILENT_SECONDS

    def _folders(self) -> Folders:
        """Those that a shard may run from. An empty one gives way to one with rows."""
        up = [heard.report for heard in self._heard.values() if self._is_up(heard)]
        held = {report.identity: set(report.held) - self._outdated[report.identity] for report in up}
        with_rows = {index for report in up for index in held[report.identity] - set(report.empty)}
        return {_site_of(report): held[report.identity] - (with_rows & set(report.empty)) for report in up}

    def _is_spare(self, site: Site) -> bool:
        """Whether it has no shard, and was up beside a shard's node at its address: it is no successor."""
        beside = (self._heard.get(each.identity) for each in self.sites if each.host == site.host)
        since = self._heard[site.identity].since
        known = any(each.identity == site.identity for each in self.sites)
        return not known and any(heard and heard.at > since for heard in beside)

    def _place(self, reporter: Site) -> None:
        folders = self._folders()
        placed, self.conflict = shards_that_stay(folders, self.sites), None
        # Anything else waits for all: a node that is still away may have the folder.
        all_up = len(folders) >= self._nodes and (not self.sites or self.has_heard_all())
        if all_up and len(placed) < self._shards:
            takers = {site: held for site, held in folders.items() if held or not self._is_spare(site)}
            try:
                placed = assign_sites(self._shards, takers, self.sites)
            except InvalidArgument as conflict:
                self.conflict = conflict
        if placed:
            self.sites = [placed.get(index) or self.sites[index] for index in range(self._shards)]
            self._first_sites = self._first_sites or self.sites
            self._given |= set(placed)
        # Only on the word of the shard's own node: by an earlier report, the folder may since have moved.
        self._outdate_others(
            reporter, {index for index in folders[reporter] if placed.get(index) == reporter}
        )

    def _outdate_others(self, site: Site, shards: set[int]) -> None:
        for identity, heard in self._heard.items():
            if identity != site.identity and self._is_up(heard):
                for index in sorted(shards.intersection(heard.report.held) - self._outdated[identity]):
                    self._outdated[identity].add(index)
                    name, other = shard_name(index), heard.report.host
                    log.warning("%s runs on %s; its other folder, on %s, is outdated", name, site.host, other)

    def outdated_on(self, identity: str) -> list[int]:
        return sorted(self._outdated[identity] - set(self.shards_of(identity)))

    def shards_of(self, identity: str) -> list[int]:
        return [index for index in sorted(self._given) if self.sites[index].identity == identity]

    def neighbours_of(self, identity: str) -> int:
        """How many shards share the node's machine."""
        own = self.shards_of(identity)
        if not own:
            return 0
        # A node may have got the address of one that is away, which makes them no neighbours.
        hosts = ([site.host for site in sites] for sites in (self.sites, self._first_sites))
        return max(len(own), min(each.count(each[own[0]]) for each in hosts))

    def reports(self) -> list[NodeReport]:
        """The last of every node that was heard."""
        return [heard.report for heard in self._heard.values()]

    def obstacles(self) -> dict[int, str]:
        """For each shard that has not started, why; nothing if it is only a matter of time."""
        found = {}
        for index, site in enumerate(self.sites):
            heard = self._heard.get(site.identity)
            if index not in self._given or heard is None or not self._is_up(heard):
                found[index] = str(self.conflict or waiting_for_its_node(shard_name(index)))
            elif index not in heard.report.started:
                found[index] = heard.report.problems.get(index, "")
        return found
