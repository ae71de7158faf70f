"""Which nodes are up, by their reports. It does no I/O."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from embedps._core.clock import Clock
from embedps._core.errors import AlreadyExists, InvalidArgument
from embedps.v1.nodes_pb2 import NodeReport
from embedps_server.launch.settings import seat_name, shard_name
from embedps_server.launch.sites import Site, waiting_for_its_node

log = logging.getLogger("embedps")

REPORT_SECONDS = 0.5
# A node that has not reported for this long is not up. That takes no shard from it.
SILENT_SECONDS = 3.0


@dataclass(frozen=True)
class Heard:
    report: NodeReport
    # The seats whose folders it has, and those that it was given.
    held: frozenset[int]
    # By seat.
    folders: Mapping[int, NodeReport.Folder]
    at: float
    # When this start of the node was first heard.
    since: float

    @property
    def site(self) -> Site:
        return Site(self.report.host, self.report.identity, self.report.on_loopback, self.report.zone)


class Attendance:
    """A subclass gives out the seats. Not for several threads at once."""

    def __init__(self, shards: int, replicas: int, nodes: int, before: Sequence[Site], clock: Clock) -> None:
        self._shards, self._replicas, self._nodes, self._clock = shards, replicas, nodes, clock
        self._began = clock.monotonic()
        # By seat, where it runs or last ran. New seats are missing until the nodes have all come.
        self.sites = list(before)
        # Why shards cannot be placed, though all nodes are up.
        self.conflict: InvalidArgument | None = None
        self._first_sites = self.sites
        # By identity.
        self._heard: dict[str, Heard] = {}
        # By start, when a twin was first refused.
        self._refused: dict[int, float] = {}

    def _place(self, reporter: Heard, is_new: bool) -> None:
        raise NotImplementedError

    def seats_of(self, identity: str) -> list[int]:
        raise NotImplementedError

    def neighbours_of(self, identity: str) -> int:
        """How many replicas divide the memory of the node's machine."""
        raise NotImplementedError

    def outdated_on(self, identity: str) -> list[int]:
        return []

    def discarded_on(self, identity: str) -> list[int]:
        return []

    def hear(self, report: NodeReport) -> None:
        self._refuse_a_twin(report)
        self._refused.pop(report.start, None)
        last, now = self._heard.get(report.identity), self._clock.monotonic()
        if last is None or last.report.start != report.start:
            log.info("the node %s has joined", report.host)
            last = None
        folders = {
            each.replica * self._shards + each.shard: each for each in report.folders if self._has_seat(each)
        }
        given = (seat for seat in report.given if seat < self._shards * self._replicas)
        heard = Heard(report, frozenset((*folders, *given)), folders, now, last.since if last else now)
        self._heard[report.identity] = heard
        self.conflict = None if self.sites else self._folder_without_a_seat()
        if not self.conflict:
            self._place(heard, last is None)
        self._first_sites = self._first_sites or self.sites

    def _has_seat(self, folder: NodeReport.Folder) -> bool:
        return folder.shard < self._shards and folder.replica < self._replicas

    def _folder_without_a_seat(self) -> InvalidArgument | None:
        """A head that has lost its disk has forgotten its options too."""
        for report in (heard.report for heard in self._up()):
            for folder in report.folders:
                if not self._has_seat(folder):
                    return InvalidArgument(
                        f"{report.host} has a folder {shard_name(folder.shard, folder.replica)}, which "
                        f"--shards {self._shards} --replicas {self._replicas} has no use for: "
                        "give the numbers that the cluster had, or remove the folder"
                    )
        return None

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

    def _is_up(self, heard: Heard) -> bool:
        return self._clock.monotonic() - heard.at < SILENT_SECONDS

    def _up(self) -> list[Heard]:
        return list(filter(self._is_up, self._heard.values()))

    def has_heard_all(self) -> bool:
        """Whether every node that is up has had the time to report since the head started."""
        all_came = self.sites and all(site.identity in self._heard for site in self.sites)
        return bool(all_came) or self._clock.monotonic() - self._began >= SILENT_SECONDS

    def _is_spare(self, site: Site) -> bool:
        """Whether it has no shard, and was up beside a shard's node at its address: it is no successor."""
        beside = (self._heard.get(each.identity) for each in self.sites if each.host == site.host)
        since = self._heard[site.identity].since
        known = any(each.identity == site.identity for each in self.sites)
        return not known and any(heard and heard.at > since for heard in beside)

    def reports(self) -> list[NodeReport]:
        """The last of every node that was heard."""
        return [heard.report for heard in self._heard.values()]

    def obstacles(self) -> dict[int, str]:
        """For each seat whose replica has not started, why; nothing if it is only a matter of time."""
        unplaced = range(len(self.sites), self._shards * self._replicas)
        found = dict.fromkeys(unplaced, f"the new replicas are waiting for all {self._nodes} nodes")
        given = {heard.report.identity: self.seats_of(heard.report.identity) for heard in self._up()}
        for seat, site in enumerate(self.sites):
            if seat not in given.get(site.identity, ()):
                found[seat] = str(self.conflict or waiting_for_its_node(seat_name(seat, self._shards)))
            elif seat not in (report := self._heard[site.identity].report).started:
                found[seat] = report.problems.get(seat, "")
        return found
