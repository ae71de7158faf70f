"""Which ports a new replica gets: the lowest that no other has, so that they stay close together."""

from collections.abc import Iterable

from embedps._core.errors import Unavailable
from embedps_server.launch.settings import ClusterSettings

_LAST_PORT = 65535
ANY_OFFSET = range(1, _LAST_PORT)


class Ports:
    """Those that a cluster has given out. An offset is as in `Post`."""

    def __init__(self, cluster: ClusterSettings, offsets: Iterable[int], others: Iterable[int] = ()) -> None:
        self._cluster = cluster
        self._taken = {cluster.join_port, *others}
        for offset in (0, *offsets):
            self._taken.update(cluster.ports_at(offset))

    def claim(self, offset: int) -> bool:
        """Takes it, if it is free."""
        ports = self._cluster.ports_at(offset)
        if is_free := max(ports) <= _LAST_PORT and self._taken.isdisjoint(ports):
            self._taken.update(ports)
        return is_free

    def take(self, host: str, offsets: Iterable[int] = ANY_OFFSET) -> int:
        """The first of these that is free."""
        if offset := next(filter(self.claim, offsets), None):
            return offset
        raise Unavailable(f"{host} has no port left for another replica")
