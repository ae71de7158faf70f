"""Which joined node runs which of the processes that the catalog needs. It does no I/O."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from embedps._core.clock import Clock
from embedps._core.errors import DataLoss, Error, InvalidArgument, Unavailable
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps.v1.storage_pb2 import Move
from embedps_server.launch.advice import Advice, Patience
from embedps_server.launch.left_overs import left_overs, sign_of_old_catalog
from embedps_server.launch.nodes.attendance import SILENT_SECONDS, Attendance
from embedps_server.launch.nodes.membership import after_hearing, closed_nodes, members, open_sites
from embedps_server.launch.nodes.moves import Moves
from embedps_server.launch.nodes.node_ports import NodePorts
from embedps_server.launch.nodes.replica_roster import ReplicaRoster, Replication
from embedps_server.launch.nodes.roster import Roster
from embedps_server.launch.nodes.spreading import Seating
from embedps_server.launch.posts import Post
from embedps_server.launch.settings import ClusterSettings
from embedps_server.launch.shard_folders import epochs_with_rows
from embedps_server.launch.site_map import EpochPlaces, SiteMap
from embedps_server.lineup import Lineup


class Planner:
    """A roster keeps the present seats on their nodes. This adds, drops and moves seats.

    Not for several threads at once.
    """

    def __init__(
        self, cluster: ClusterSettings, site_map: SiteMap, replication: Replication, clock: Clock
    ) -> None:
        self._cluster, self.replication, self._clock = cluster, replication, clock
        self.site_map = site_map
        # As last followed.
        self.lineup: Lineup | None = None
        self.moves = Moves(replication, clock)
        self.roster = self._new_roster()
        # Why nothing may run: there is no catalog to say which folders count, or only an old copy.
        self.confusion: DataLoss | None = None
        self._lacks_catalog = False
        # The seats from this one on are new to the scaling that is under way.
        self._first_new_seat: int | None = None
        self._scaling_since: float | None = None
        self._patience = Patience(clock)
        self.change_to(site_map)

    def _new_roster(self) -> Attendance:
        present, nodes = self.site_map.present, self._nodes()
        if not self.site_map.heals:
            return Roster(present.formation, nodes, present.sites, self._clock)
        repair_after = self._cluster.repair_after
        return ReplicaRoster(
            present.formation, nodes, present.sites, self._clock, self.replication, repair_after
        )

    def _nodes(self) -> int:
        site_map, asked = self.site_map, self._cluster.nodes
        asked = min(asked, len(members(site_map))) if site_map.has_shrunk else asked
        # Otherwise fewer may be meant: an operator may have moved a node's folders by hand.
        may_have_grown = site_map.sizes or site_map.has_had_replicas
        return (
            max(asked, len({site.identity for site in site_map.present.sites})) if may_have_grown else asked
        )

    def change_to(self, site_map: SiteMap) -> None:
        former, self.site_map = self.site_map, site_map
        is_reshaped = site_map.present.formation != former.present.formation or site_map.heals != former.heals
        if is_reshaped or site_map.present.sites not in (former.present.sites, self.roster.sites):
            roster = self._new_roster()
            roster.take_over(self.roster)
            self.roster = roster
        roster, move = self.roster, self.lineup and self.lineup.move
        roster.nodes, roster.has_catalog = self._nodes(), self.lineup is not None
        roster.is_scaling = self.lineup is not None and self.lineup.is_scaling
        roster.closed = closed_nodes(site_map) | ({move.node} if move else set())
        roster.moving = site_map.present.seat_of(move) if move else None
        roster.abandoned_for = move.node if move and move.stage == Move.ABANDONED else ""

    def ports(self) -> NodePorts:
        return NodePorts(self._cluster, self.site_map, self.roster)

    def hear(self, report: NodeReport) -> NodeOrders | None:
        """Without the settings. None while the replicas have no places: the node then goes on as it is."""
        self.roster.hear(report)
        if self._lacks_catalog:
            self.do_without_catalog()
        roster, identity = self.roster, report.identity
        heard, site_map = roster.last_of(identity), self.site_map
        assert heard is not None
        ports = self.ports()
        present, coming = ports.placed(site_map.present, roster.sites, must_run=True), site_map.coming
        if coming:
            sites = [heard.site if site.identity == identity else site for site in coming.sites]
            coming = ports.placed(coming, sites, must_run=True)
        self.change_to(after_hearing(replace(site_map, present=present, coming=coming), heard, roster))
        # It would start empty shards in place of those that have the rows.
        is_ahead = self.sign_of_old_catalog([report]) and not any(
            each.has_rows for each in heard.folders.values()
        )
        return self._orders_for(report) if roster.sites and not (self.confusion or is_ahead) else None

    def sign_of_old_catalog(self, reports: Sequence[NodeReport] = ()) -> DataLoss | None:
        """By default, on any node that is up."""
        folders = (
            each for report in reports or [h.report for h in self.roster.up()] for each in report.folders
        )
        return self.lineup and sign_of_old_catalog(folders, self.lineup, self.replication.cluster_id())

    def _orders_for(self, report: NodeReport) -> NodeOrders:
        roster, site_map, identity = self.roster, self.site_map, report.identity
        seats, neighbours = roster.seats_of(identity), roster.neighbours_of(identity)

        def with_neighbours(post: Post) -> Post:
            if not post.is_coming:
                return replace(post, neighbours=neighbours)
            # The second process of a move has at once the budget that it will keep, which is checked.
            is_arrival = post.epoch == site_map.present.formation.epoch
            return replace(post, neighbours=max(post.neighbours, neighbours)) if is_arrival else post

        posts = [
            with_neighbours(post)
            for site, post in site_map.posts()
            if site.identity == identity and (post.is_coming or post.seat in seats)
        ]
        discarded = {*map(site_map.present.name_of, roster.discarded_on(identity))}
        if self.lineup and self.replication.is_sure():
            discarded.update(left_overs(report.folders, self.lineup, self.replication))
        return NodeOrders(
            posts=[asdict(post) for post in posts],  # type: ignore[misc]
            outdated=map(site_map.present.name_of, roster.outdated_on(identity)),
            discarded=sorted(discarded.difference(post.name for post in posts)),
            is_removed=any(node.removed_start for node in site_map.nodes if node.site.identity == identity),
        )

    def do_without_catalog(self) -> None:
        self._lacks_catalog = True
        folders = [folder for heard in self.roster.up() for folder in heard.report.folders]
        try:
            self.change_to(
                self.site_map.without_catalog(
                    epochs_with_rows(folders), (self._cluster.shards, self._cluster.replicas)
                )
            )
            self.confusion = None
        except DataLoss as confusion:
            self.confusion = confusion

    def follow(self, lineup: Lineup) -> Advice:
        self._lacks_catalog = False
        try:
            self.site_map.check_is_not_ahead_of(lineup)
        except DataLoss as confusion:
            self.confusion = confusion
            return Advice()
        self.lineup, self.confusion = lineup, None
        self.change_to(self.site_map.following(lineup))
        if lineup.is_scaling:
            return self._scale()
        self._first_new_seat = self._scaling_since = None
        self._patience.renew()
        if not self.site_map.present.is_placed:
            return Advice()
        if lineup.move:
            site_map, advice = self.moves.follow(lineup.move, self.site_map, self.roster, self.ports())
            self.change_to(site_map)
            return advice
        return self.moves.next(self.site_map, self.roster) if self.knows_who_is_up() else Advice()

    def knows_who_is_up(self) -> bool:
        """A node without a seat may be yet to find this head."""
        silent = (node.site.identity for node in members(self.site_map))
        return all(
            self.roster.last_of(each) or self.roster.silence_of(each) >= SILENT_SECONDS for each in silent
        )

    def _scale(self) -> Advice:
        site_map = self.site_map
        epoch = site_map.coming or site_map.present
        self._scaling_since = self._scaling_since or self._clock.monotonic()
        is_informed = self.knows_who_is_up() and self.roster.has_heard_since(self._scaling_since)
        if not epoch.is_placed and (site_map.coming or epoch.places) and is_informed:
            self._first_new_seat = len(epoch.places)
            try:
                epoch = self._filled(epoch)
            except Error as refusal:
                return Advice(refusal=refusal)
            self.change_to(
                replace(site_map, coming=epoch) if site_map.coming else replace(site_map, present=epoch)
            )
        first = 0 if site_map.coming else self._first_new_seat
        return Advice() if first is None else self._watch(epoch, range(first, len(epoch.places)))

    def _filled(self, epoch: EpochPlaces) -> EpochPlaces:
        seating, takers = Seating(epoch.formation, epoch.sites), open_sites(self.site_map, self.roster)
        if not seating.can_fill(takers):
            names = ", ".join(site.host for site in takers) or "none"
            raise InvalidArgument(
                f"each of a shard's replicas ({epoch.formation.replicas}) needs a node of its own, and those "
                f"that are up and not drained are too few ({names}): add one with psctl join"
            )
        return self.ports().placed(epoch, seating.fill([], takers))

    def _watch(self, epoch: EpochPlaces, seats: Sequence[int]) -> Advice:
        sites, up = epoch.sites, {heard.report.identity for heard in self.roster.up()}
        for seat in seats:
            if problem := self.roster.process_on(sites[seat].identity, epoch.formation.epoch, seat).problem:
                return self._patience.advice(f"on {sites[seat].host}, {problem}")
        self._patience.renew()
        away = next((seat for seat in seats if sites[seat].identity not in up), None)
        return Advice("" if away is None else f"{sites[away].host}, which has {epoch.name_of(away)}, is away")

    def check_is_settled(self) -> None:
        """Before an operator's change to the nodes."""
        if not (self.lineup and self.replication.is_sure() and self.knows_who_is_up()):
            raise Unavailable(
                "the coordinator has just started, or has no catalog; see psctl status, and try again"
            )
