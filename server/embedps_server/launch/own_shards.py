"""Keeps the replicas on the coordinator's own Ray to what the catalog says. It runs in that actor."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from embedps._core.clock import Clock
from embedps._core.errors import DataLoss, Error, InvalidArgument
from embedps_server.launch import named_actors
from embedps_server.launch.advice import Advice, Patience, advise
from embedps_server.launch.crew import Crew
from embedps_server.launch.left_overs import (
    discard,
    empty_the_bin,
    is_unseated,
    left_overs,
    sign_of_old_catalog,
)
from embedps_server.launch.one_machine import placed_here
from embedps_server.launch.polling import Polling
from embedps_server.launch.posts import parse_name
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import epochs_with_rows, folder_reports
from embedps_server.launch.site_map import SiteMap
from embedps_server.launch.site_map_file import SiteMapFile
from embedps_server.lineup import Lineup
from embedps_server.machine import addresses

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer


class FixedShards:
    """On a Ray cluster that someone else runs."""

    # Why the cluster cannot start.
    refusal: Error | None = None
    # Whether `site_map` is by the word of the catalog, if there is one.
    has_compared = True

    def __init__(self, site_map: SiteMap) -> None:
        self.site_map = site_map
        self._polling: Polling | None = None

    def follow(self, coordinator: "CoordinatorServer") -> None:
        self._polling = Polling(lambda: self._step(coordinator))

    def _step(self, coordinator: "CoordinatorServer") -> None:
        if (lineup := coordinator.lineup()) and lineup.is_scaling:
            coordinator.refuse_scaling(
                InvalidArgument(
                    "a cluster that was started with --ray-address cannot be scaled: use psctl join"
                )
            )

    def catch_up(self) -> None:
        """With a scaling that has only just returned."""
        if self._polling:
            self._polling.catch_up()

    def stop(self) -> None:
        self.catch_up()
        if self._polling:
            self._polling.stop()


class OwnShards(FixedShards):
    def __init__(self, cluster: ClusterSettings, node: NodeSettings, site_map: SiteMap) -> None:
        super().__init__(site_map)
        self._cluster, self._node, self._file = cluster, node, SiteMapFile(node.data_dir)
        # The last coordinator may have died at any point.
        running = {name for name in map(str, ray.util.list_named_actors()) if parse_name(name)}
        self._crew = Crew(node.logs, (post for _, post in site_map.posts() if post.name in running))
        self._strays = sorted(running.difference(self._crew.posts))
        # The last that was carried out in full.
        self._done: Lineup | None = None
        # The last whose left-overs have all been deleted.
        self._cleared: Lineup | None = None
        self.has_compared = False
        # The new processes of a scaling, until they serve.
        self._starting: set[str] = set()
        self._patience = Patience(Clock())

    def _step(self, coordinator: "CoordinatorServer") -> None:
        is_in_charge, lineup, advice = bool(coordinator.charge), coordinator.lineup(), Advice()
        if is_in_charge and not self.has_compared:
            self.refusal = self._compare(lineup, coordinator.cluster_id())
            if self.refusal:
                return coordinator.relocate((), self.site_map.present.formation.epoch)
        if lineup and lineup != self._done:
            advice = self._carry_out(lineup)
        if lineup and lineup.is_scaling and not advice.refusal:
            advice = self._patience.advice(self._problem())
        else:
            self._patience.renew()
        unstored = self._file.remember(self.site_map, has_catalog=lineup is not None)
        # A cluster that had nodes may have been stopped in the middle of a move.
        advice = advice._replace(ends_move=lineup.move if lineup else None)
        advise(coordinator, self._cluster.port, self.site_map, advice, unstored)
        self.has_compared |= is_in_charge
        if lineup and lineup != self._cleared:
            self._delete_left_overs(lineup, coordinator)

    def _compare(self, lineup: Lineup | None, cluster_id: int) -> DataLoss | None:
        folders = folder_reports(self._node.data_dir)
        try:
            if lineup is None:
                self.site_map.without_catalog(epochs_with_rows(folders), self.site_map.present.size)
                return None
            self.site_map.check_is_not_ahead_of(lineup)
        except DataLoss as refusal:
            return refusal
        return sign_of_old_catalog(folders, lineup, cluster_id)

    def _carry_out(self, lineup: Lineup) -> Advice:
        """What goes makes room for what comes, so it goes first."""
        self.site_map = self.site_map.following(lineup)
        self._crew.kill(self._strays)
        self._strays = []
        self._crew.keep_only([post for _, post in self.site_map.posts()])
        try:
            self.site_map = placed_here(self.site_map, self._cluster, self._node, self._is_free)
        except Error as refusal:
            return Advice(refusal=refusal)
        if self._file.remember(self.site_map) and lineup.is_scaling:
            return Advice()
        posts = [post for _, post in self.site_map.posts()]
        self._starting.update(post.name for post in posts if post.name not in self._crew.posts)
        self._crew.start(self._cluster, self._node, posts)
        self._done = lineup
        return Advice()

    def _delete_left_overs(self, lineup: Lineup, coordinator: "CoordinatorServer") -> None:
        data_dir = self._node.data_dir
        unseated = [each for each in folder_reports(data_dir) if is_unseated(each, lineup, coordinator)]
        gone = [name for name in left_overs(unseated, lineup, coordinator) if discard(Path(data_dir, name))]
        empty_the_bin(data_dir)
        self._cleared = lineup if len(gone) == len(unseated) else None

    def _is_free(self, offset: int) -> bool:
        with contextlib.suppress(Error):
            addresses.check_free(self._node.host, self._cluster.ports_at(offset))
            return True
        return False

    def _problem(self) -> str:
        states = named_actors.ask_all(self._starting.intersection(self._crew.posts), "state", 0.2)
        self._starting.difference_update(name for name, state in states.items() if state.serving)
        return next((str(state.problem) for state in states.values() if state.problem), "")
