"""A clear error for a client of 0.1.0 whose cluster has been scaled.

That client cannot follow. When a shard is gone it asks for the addresses again, ignores any error, and
breaks on another number of them. So it is given as many as it knows, all the coordinator's own.
"""

from types import SimpleNamespace
from typing import Any, NoReturn

from embedps._core.errors import NotFound
from embedps.v1 import shard_pb2
from embedps.v1.coordinator_pb2 import Cluster
from embedps_server.config import CoordinatorConfig
from embedps_server.machine.addresses import LOOPBACK, join_address
from embedps_server.rpc.hosting import Service, takes_bytes

# It allows 0.25 s for that question, which gRPC rounds up, and seconds when it connects.
_SEARCH_SECONDS = 0.26
_MOST_HOSTS = 4096


@takes_bytes
def _refuse(_request: Any, _context: Any) -> NoReturn:
    raise NotFound(
        "this is the coordinator, and no shard. If a client was sent here, the cluster has been scaled "
        "since it connected: connect again, or upgrade embedps, which then follows by itself"
    )


def signpost_service() -> Service:
    descriptor = shard_pb2.DESCRIPTOR.services_by_name["Shard"]
    return descriptor, SimpleNamespace(**dict.fromkeys(descriptor.methods_by_name, _refuse))


class OldClients:
    """Those of 0.1.0, which do not follow a scaling."""

    def __init__(self, config: CoordinatorConfig) -> None:
        loopback = join_address(LOOPBACK, config.listener.port)
        self._signpost = Cluster.Shard(address=config.address, loopback_address=loopback)
        # By host, the epoch and the number of shards that it was told when it last connected.
        self._told: dict[str, tuple[int, int]] = {}

    def answer(self, cluster: Cluster, context: Any) -> Cluster:
        host, now = context.peer().rpartition(":")[0], (cluster.epoch, len(cluster.shards))
        if context.time_remaining() > _SEARCH_SECONDS:
            if host in self._told or len(self._told) < _MOST_HOSTS:
                self._told[host] = now
        elif (told := self._told.get(host, now)) != now:
            return Cluster(id=cluster.id, shards=[self._signpost] * told[1])
        return cluster
