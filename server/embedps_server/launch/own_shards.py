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
from embedps_server.launch.one_machine import placed_here
from embedps_server.launch.placement import Placement
from embedps_server.launch.placement_file import PlacementFile
from embedps_server.launch.polling import Polling
from embedps_server.launch.posts import parse_name
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import (
    discard,
    empty_the_bin,
    epochs_with_rows,
    folder_reports,
    is_left_over,
    name_of,
)
from embedps_server.layout import Layout
from embedps_server.machine import addresses

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer


class FixedShards:
    """On a Ray cluster that someone else runs."""

    # Why the cluster cannot start.
    refusal: Error | None = None
    # Whether `placement` is by the word of the catalog, if there is one.
    has_compared = True

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._polling: Polling | None = None

    def follow(self, coordinator: "CoordinatorServer") -> None:
        self._polling = Polling(lambda: self._step(coordinator))

    def _step(self, coordinator: "CoordinatorServer") -> None:
        if (layout := coordinator.layout()) and layout.is_scaling:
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
    def __init__(self, cluster: ClusterSettings, node: NodeSettings, placement: Placement) -> None:
        super().__init__(placement)
        self._cluster, self._node, self._file = cluster, node, PlacementFile(node.data_dir)
        # The last coordinator may have died at any point.
        running = {name for name in map(str, ray.util.list_named_actors()) if parse_name(name)}
        self._crew = Crew(node.logs, (post for _, post in placement.posts() if post.name in running))
        self._strays = sorted(running.difference(self._crew.posts))
        # The last that was carried out in full.
        self._done: Layout | None = None
        self.has_compared = False
        # The new processes of a scaling, until they serve.
        self._starting: set[str] = set()
        self._patience = Patience(Clock())

    def _step(self, coordinator: "CoordinatorServer") -> None:
        is_in_charge, layout, advice = bool(coordinator.charge), coordinator.layout(), Advice()
        if layout is None:
            if is_in_charge and not self.has_compared:
                self._check_folders()
        elif layout != self._done:
            advice = self._carry_out(layout, coordinator.cluster_id())
        if layout and layout.is_scaling and not advice.refusal:
            advice = self._patience.advice(self._problem())
        else:
            self._patience.has_run_out("")
        unstored = self._file.remember(self.placement)
        if not self.refusal:
            # A cluster that had nodes may have been stopped in the middle of a move.
            advice = advice._replace(ends_move=layout.move if layout else None)
            advise(coordinator, self._cluster.port, self.placement, advice, unstored)
        self.has_compared |= is_in_charge

    def _check_folders(self) -> None:
        try:
            self.placement.without_catalog(epochs_with_rows(folder_reports(self._node.data_dir)))
        except DataLoss as refusal:
            self.refusal = refusal

    def _carry_out(self, layout: Layout, cluster_id: int) -> Advice:
        """What goes makes room for what comes, so it goes first."""
        self.refusal = None
        self.placement = self.placement.following(layout)
        self._crew.kill(self._strays)
        self._strays = []
        self._crew.keep_only([post for _, post in self.placement.posts()])
        is_clear = self._delete_left_overs(layout, cluster_id)
        try:
            self.placement = placed_here(self.placement, self._cluster, self._node, self._is_free)
        except Error as refusal:
            return Advice(refusal=refusal)
        if self._file.remember(self.placement) and layout.is_scaling:
            return Advice()
        posts = [post for _, post in self.placement.posts()]
        self._starting.update(post.name for post in posts if post.name not in self._crew.posts)
        self._crew.start(self._cluster, self._node, posts)
        self._done = layout if is_clear else None
        return Advice()

    def _delete_left_overs(self, layout: Layout, cluster_id: int) -> bool:
        data_dir, is_clear = self._node.data_dir, True
        for folder in folder_reports(data_dir):
            if is_left_over(folder, layout, cluster_id):
                try:
                    discard(Path(data_dir, name_of(folder)))
                except OSError:
                    is_clear = False
        empty_the_bin(data_dir)
        return is_clear

    def _is_free(self, offset: int) -> bool:
        with contextlib.suppress(Error):
            addresses.check_free(self._node.host, self._cluster.ports_at(offset))
            return True
        return False

    def _problem(self) -> str:
        states = named_actors.ask_all(self._starting.intersection(self._crew.posts), "state", 0.2)
        self._starting.difference_update(name for name, state in states.items() if state.serving)
        return next((str(state.problem) for state in states.values() if state.problem), "")
