"""Where a cluster's shards are, with a link to each."""

import ipaddress
import math
from contextlib import suppress

import grpc

from embedps._transport.coordinator_link import CoordinatorLink
from embedps._transport.link import Link
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps.v1.coordinator_pb2 import Cluster, GetClusterRequest

_RELOCATE_SECONDS = 1.0


class Topology:
    def __init__(
        self, cluster: Cluster, coordinator: CoordinatorLink, settings: Settings, runtime: Runtime
    ) -> None:
        self.cluster, self.epoch, self.coordinator = cluster.id, cluster.epoch, coordinator
        self._clock, self._local = runtime.clock, _is_loopback(settings.address)
        self._relocated = -math.inf
        self.links = [
            Link(index, address, settings, runtime) for index, address in enumerate(self._addresses(cluster))
        ]

    def _addresses(self, cluster: Cluster) -> list[str]:
        return [(self._local and shard.loopback_address) or shard.address for shard in cluster.shards]

    def relocate(self) -> None:
        """Follow shards that came back at other addresses. Called between failed attempts."""
        now = self._clock.monotonic()
        if now - self._relocated > _RELOCATE_SECONDS:
            self._relocated = now
            with suppress(grpc.RpcError):
                cluster = self.coordinator.send("GetCluster", GetClusterRequest(), 0.25)
                if cluster.id == self.cluster:
                    for link, address in zip(self.links, self._addresses(cluster), strict=True):
                        if link.address != address:
                            link.connect(address)

    def close(self) -> None:
        for link in self.links:
            link.close()


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
