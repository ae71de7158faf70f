"""Which nodes are up, by their reports. It does no I/O."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from embedps._core.clock import Clock
from embedps._core.errors import AlreadyExists, InvalidArgument
from embedps.v1.nodes_pb2 import NodeReport
from embedps_server.launch.posts import plain_name, seat_name
from embedps_server.launch.shard_folders import name_of
from embedps_server.launch.sites import Site, waiting_for_its_node
from embedps_server.lineup import Formation

log = logging.getLogger("embedps")

REPORT_SECONDS = 0.5
# A node that has not reported for this long is not up. That takes no shard from it.
SILENT_SECONDS = 3.0
# Long enough for a node to find a coordinator that has just taken charge.
AWAY_SECONDS = 2 * SILENT_SECONDS


@dataclass(frozen=True)
class Heard:
    report: NodeReport
    # By seat of the present epoch, the processes that it was given, and the folders that it has.
    processes: Mapping[int, NodeReport.Process]
    folders: Mapping[int, NodeReport.Folder]
    at: float
    # When this start of the node was first heard.
    since: float

    @property
    def held(self) -> frozenset[int]:
        return frozenset((*self.processes, *self.folders))

    @property
    def site(self) -> Site:
        return Site(self.report.host, self.report.identity, self.report.on_loopback, self.report.zone)


class Attendance:
    """A subclass gives out the seats of the present epoch. Not for several threads at once."""

    def __init__(self, formation: Formation, nodes: int, before: Sequence[Site], clock: Clock) -> None:
        self._formation, self._clock = formation, clock
        self._began = clock.monotonic()
        # How many nodes there are to wait for.
        self.nodes = nodes
        # The identities of those that are to get no further seat.
        self.closed: Collection[str] = ()
        # A seat that is being moved on purpose.
        self.moving: int | None = None
        # If that move has been given up: the node that still has its second process.
        self.abandoned_for = ""
        # New seats are then not for a roster to give out.
        self.is_scaling = False
        # With one, a folder that has no seat is no sign of wrong numbers.
        self.has_catalog = False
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

    def take_over(self, former: "Attendance") -> None:
        """From one that had other seats."""
        self._began, self._refused = former._began, former._refused
        self._heard = {
            node: self._read(each.report, each.at, each.since) for node, each in former._heard.items()
        }

    def _read(self, report: NodeReport, at: float, since: float) -> Heard:
        epoch, shards, _ = self._formation
        folders = {
            each.replica * shards + each.shard: each for each in report.folders if self._has_seat(each)
        }
        processes = {
            each.post.seat: each
            for each in report.processes
            if (each.post.epoch, each.post.shards) == (epoch, shards)
            and each.post.seat < self._formation.seats
        }
        return Heard(report, processes, folders, at, since)

    def hear(self, report: NodeReport) -> None:
        self._refuse_a_twin(report)
        self._refused.pop(report.start, None)
        last, now = self._heard.get(report.identity), self._clock.monotonic()
        if last is None or last.report.start != report.start:
            log.info("the node %s has joined", report.host)
            last = None
        heard = self._heard[report.identity] = self._read(report, now, last.since if last else now)
        self.conflict = None if self.sites or self.has_catalog else self._folder_without_a_seat()
        if not self.conflict:
            self._place(heard, last is None)
        self._first_sites = self._first_sites or self.sites

    def _name(self, seat: int) -> str:
        return seat_name(seat, self._formation.shards, self._formation.epoch)

    def _has_seat(self, folder: NodeReport.Folder) -> bool:
        epoch, shards, replicas = self._formation
        return folder.epoch == epoch and folder.shard < shards and folder.replica < replicas

    def _folder_without_a_seat(self) -> InvalidArgument | None:
        """A head that has lost its disk has forgotten its options too."""
        epoch, shards, replicas = self._formation
        for report in (heard.report for heard in self.up()):
            for folder in report.folders:
                if not self._has_seat(folder) and (folder.epoch == epoch or folder.has_rows):
                    return InvalidArgument(
                        f"{report.host} has a folder {name_of(folder)}, which "
                        f"--shards {shards} --replicas {replicas} has no use for: "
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

    def up(self) -> list[Heard]:
        return list(filter(self._is_up, self._heard.values()))

    def has_heard_since(self, moment: float) -> bool:
        """Whether every node has reported since, or is no longer up: it may have been stopped just before."""
        return all(heard.at >= moment for heard in self.up())

    def has_heard_all(self) -> bool:
        """Whether every node that is up has had the time to report since the head started."""
        all_came = self.sites and all(site.identity in self._heard for site in self.sites)
        return bool(all_came) or self._clock.monotonic() - self._began >= SILENT_SECONDS

    def _all_have_come(self) -> bool:
        up = self.up()
        held = {seat for heard in up for seat in heard.held}
        # Where some folders are there and some are not, one more node may be about to report.
        is_clear = len(held) in (0, self._formation.seats) or self.has_heard_all()
        return len(up) >= self.nodes and is_clear

    def _is_spare(self, site: Site) -> bool:
        """Whether it has no shard, and was up beside a shard's node at its address: it is no successor."""
        beside = (self._heard.get(each.identity) for each in self.sites if each.host == site.host)
        since = self._heard[site.identity].since
        known = any(each.identity == site.identity for each in self.sites)
        return not known and any(heard and heard.at > since for heard in beside)

    def last_of(self, identity: str) -> Heard | None:
        return self._heard.get(identity)

    def process_on(self, identity: str, epoch: int, seat: int) -> NodeReport.Process:
        """As the node last reported it; empty if it did not."""
        processes = self._heard[identity].report.processes if identity in self._heard else ()
        found = (each for each in processes if (each.post.epoch, each.post.seat) == (epoch, seat))
        return next(found, NodeReport.Process())

    def silence_of(self, identity: str) -> float:
        """In seconds, as far as this head knows."""
        last = self._heard.get(identity)
        return self._clock.monotonic() - (last.at if last else self._began)

    def obstacles(self) -> dict[int, str]:
        """For each seat whose replica has not started, why; nothing if it is only a matter of time."""
        unplaced = range(len(self.sites), self._formation.seats)
        found = dict.fromkeys(unplaced, f"the new replicas are waiting for all {self.nodes} nodes")
        given = {heard.report.identity: self.seats_of(heard.report.identity) for heard in self.up()}
        for seat, site in enumerate(self.sites):
            if seat not in given.get(site.identity, ()):
                found[seat] = str(self.conflict or waiting_for_its_node(plain_name(self._name(seat))))
            elif not (process := self._heard[site.identity].processes.get(seat)):
                found[seat] = ""
            elif not process.has_started:
                found[seat] = process.problem
        return found
