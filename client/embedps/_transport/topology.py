"""Where a cluster's shards are in one epoch, with a link to each."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from embedps._core.errors import Unavailable
from embedps._core.locking import under_lock
from embedps._transport.coordinator_link import CoordinatorLink
from embedps._transport.forks import traffic
from embedps._transport.link import SCALED, Link
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps._transport.watch import Watch
from embedps.v1.coordinator_pb2 import Cluster, GetClusterRequest

T = TypeVar("T")

GET_CLUSTER = GetClusterRequest(follows_scaling=True)
# Between two questions to the coordinator, while attempts fail.
_RELOCATE_SECONDS = 0.08
# And while calls are made and all is well, to hear of new replicas and standby coordinators.
_REFRESH_SECONDS = 30.0


class Topology:
    # Set once, when a later epoch is seen. The shards of this one then apply nothing, ever again.
    successor: "Topology | None" = None

    def __init__(
        self, cluster: Cluster, coordinator: CoordinatorLink, settings: Settings, runtime: Runtime
    ) -> None:
        self.cluster, self.epoch, self.coordinator = cluster.id, cluster.epoch, coordinator
        self._settings, self._runtime, self._now = settings, runtime, runtime.clock.monotonic
        self._relocated, self._refresh_at = -math.inf, self._now() + _REFRESH_SECONDS
        self._following = threading.RLock()
        self._terms = [0] * len(cluster.shards)
        self._watch: Watch | None = None
        self._closed = False
        self.links = [
            Link(index, self.epoch, self.address_of(shard), settings, runtime)
            for index, shard in enumerate(cluster.shards)
        ]
        self.follow(cluster)

    def address_of(self, place: Cluster.Shard | Cluster.Replica) -> str:
        return (self.coordinator.is_local and place.loopback_address) or place.address

    def watched(self, work: Callable[..., T], *arguments: Any) -> T:
        """For work that waits for shards. It fails, and so is tried again, if their primary changes."""
        if (now := self._now()) > self._refresh_at:
            self._refresh_at = now + _REFRESH_SECONDS
            self._runtime.threads.start_watcher(self._look_aside)
        return work(*arguments) if self._watch is None else self._watch.over(work, *arguments)

    def refresh_soon(self) -> None:
        """After a timeout, which may have been too short for a second attempt, and so for `relocate`."""
        self._refresh_at = -math.inf

    def relocate(self) -> None:
        """Between failed attempts: follow shards that have moved, and raise if others have their rows."""
        self._look_if_due()
        if self.successor is not None:
            raise Unavailable(SCALED)

    def look(self) -> None:
        """Ask the coordinator once, and briefly."""
        with suppress(grpc.RpcError):
            self.follow(self.coordinator.send("GetCluster", GET_CLUSTER, 0.25))

    def _look_if_due(self) -> None:
        if self.successor is None and (now := self._now()) - self._relocated > _RELOCATE_SECONDS:
            self._relocated = now
            self.look()

    def _look_aside(self) -> None:
        # What gRPC raises on a channel that another thread has closed.
        with suppress(ValueError):
            traffic.run(self._look_if_due)

    def follow(self, cluster: Cluster) -> None:
        # An answer may be late, or from a coordinator that is no longer in charge.
        if cluster.id == self.cluster and cluster.epoch >= self.epoch:
            self._runtime.threads.uninterrupted(under_lock, self._following, self._follow, cluster)

    def _follow(self, cluster: Cluster) -> None:
        if self._closed:
            return
        if self.successor is not None:
            self.successor.follow(cluster)
        elif cluster.epoch > self.epoch:
            self.successor = Topology(cluster, self.coordinator, self._settings, self._runtime)
            self._end_watch()
            for link in self.links:
                link.supersede()
        else:
            self._follow_primaries(cluster)

    def _follow_primaries(self, cluster: Cluster) -> None:
        self.coordinator.learn(cluster)
        has_replicas = cluster.replicas > 1 or any(len(shard.replicas) > 1 for shard in cluster.shards)
        if self._watch is None and (cluster.coordinators or has_replicas):
            self._watch = Watch(self._runtime, self._look_aside)
        for link, shard in zip(self.links, cluster.shards, strict=True):
            if shard.term >= self._terms[link.index]:
                self._terms[link.index] = shard.term
                if link.address != (address := self.address_of(shard)):
                    link.move_to(address)

    def _end_watch(self) -> None:
        if self._watch is not None:
            self._watch.close()

    def close(self) -> None:
        """Its successors too."""
        under_lock(self._following, setattr, self, "_closed", True)
        self._end_watch()
        for link in self.links:
            link.close()
        if self.successor is not None:
            self.successor.close()
