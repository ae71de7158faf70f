"""Where a cluster's shards are, with a link to each."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from embedps._core.locking import under_lock
from embedps._transport.coordinator_link import CoordinatorLink
from embedps._transport.forks import traffic
from embedps._transport.link import Link
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps._transport.watch import Watch
from embedps.v1.coordinator_pb2 import Cluster, GetClusterRequest

T = TypeVar("T")

# Between two questions to the coordinator. A failover takes less time than a restart.
_RELOCATE_SECONDS, _RELOCATE_REPLICAS_SECONDS = 1.0, 0.1


class Topology:
    def __init__(
        self, cluster: Cluster, coordinator: CoordinatorLink, settings: Settings, runtime: Runtime
    ) -> None:
        self.cluster, self.epoch, self.coordinator = cluster.id, cluster.epoch, coordinator
        self._runtime, self._relocated = runtime, -math.inf
        self._following = threading.RLock()
        self._terms = [0] * len(cluster.shards)
        self._watch: Watch | None = None
        self.links = [
            Link(index, self.address_of(shard), settings, runtime)
            for index, shard in enumerate(cluster.shards)
        ]
        self.follow(cluster)

    def address_of(self, place: Cluster.Shard | Cluster.Replica) -> str:
        return (self.coordinator.is_local and place.loopback_address) or place.address

    def watched(self, work: Callable[..., T], *arguments: Any) -> T:
        """For work that waits for shards. It fails, and so is tried again, if their primary changes."""
        return work(*arguments) if self._watch is None else self._watch.over(work, *arguments)

    def relocate(self) -> None:
        """Follow shards that have another primary or address. Called between failed attempts."""
        now = self._runtime.clock.monotonic()
        if now - self._relocated > (_RELOCATE_REPLICAS_SECONDS if self._watch else _RELOCATE_SECONDS):
            self._relocated = now
            with suppress(grpc.RpcError):
                self.follow(self.coordinator.send("GetCluster", GetClusterRequest(), 0.25))

    def _relocate_unless_closed(self) -> None:
        # What gRPC raises on a channel that another thread has closed.
        with suppress(ValueError):
            traffic.run(self.relocate)

    def follow(self, cluster: Cluster) -> None:
        if cluster.id == self.cluster:
            self._runtime.threads.uninterrupted(under_lock, self._following, self._follow, cluster)

    def _follow(self, cluster: Cluster) -> None:
        self.coordinator.learn(cluster)
        if self._watch is None and (cluster.coordinators or cluster.shards[0].replicas):
            self._watch = Watch(self._runtime, self._relocate_unless_closed)
        for link, shard in zip(self.links, cluster.shards, strict=True):
            # An answer may be late, or from a coordinator that is no longer in charge.
            if shard.term >= self._terms[link.index]:
                self._terms[link.index] = shard.term
                if link.address != (address := self.address_of(shard)):
                    link.move_to(address)

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
        for link in self.links:
            link.close()
