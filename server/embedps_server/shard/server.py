"""One shard, serving."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from prometheus_client.core import Metric

from embedps_server.config import ShardConfig
from embedps_server.log.folder import SNAPSHOT, ShardFolder
from embedps_server.machine.machine import Machine
from embedps_server.machine.memory import (
    allow_many_connections,
    default_memory_budget,
    keep_freed_pages,
    loading_warning,
    memory_warning,
)
from embedps_server.rpc.hosting import Host, Service
from embedps_server.rpc.metrics import serve_metrics, shard_metrics, with_label
from embedps_server.rpc.socket_host import SocketHost
from embedps_server.shard.segments import Segments
from embedps_server.shard.services import ShardServices
from embedps_server.shard.streams import MAX_STREAMS

# Shared memory may take this share of the memory budget, on top of it.
_SHARED_MEMORY_SHARE = 8


class ShardServer:
    """Recovers from its folder, then serves until `stop`, which takes a last snapshot."""

    def __init__(
        self, config: ShardConfig, extra_services: Sequence[Service] = (), machine: Machine | None = None
    ) -> None:
        keep_freed_pages()
        allow_many_connections()
        budget = config.memory_budget or default_memory_budget(config.neighbours)
        machine = machine or Machine()
        stored = sum(map(machine.disk.size, ShardFolder(machine.disk, config.folder).files(SNAPSHOT)[-1:]))
        if warning := loading_warning(stored) or memory_warning(budget, config.neighbours):
            logging.getLogger("embedps").warning("%s", warning)
        with ExitStack() as stack:
            segments = Segments(budget // _SHARED_MEMORY_SHARE)
            stack.callback(segments.close)
            services = ShardServices(config, budget, segments, machine)
            stack.callback(services.close)
            self._config, self._services = config, services
            self._shard, self._rows = services.shard, services.rows
            stack.callback(serve_metrics(config.listener, self.metrics))
            # A socket is not encrypted.
            if config.security.cert_file is None:
                self._sockets = SocketHost(config.listener.host, config.listener.socket_port, self._rows)
                stack.callback(self._sockets.stop)
                self._rows.socket_offer, self._rows.read_key = self._sockets.offer, self._sockets.read_key
            host = Host(config.listener, config.security, MAX_STREAMS)
            host.start([*services.all, *extra_services])
            stack.callback(host.stop)
            stack.callback(self._rows.streams.close)
            stack.callback(services.resign)
            self._running = stack.pop_all()

    def metrics(self) -> Iterator[Metric]:
        state = self._shard.guarded.state
        capacities = {key: table.capacity for key, table in state.tables.items()} if state else {}
        # The tables of a backup, or of both sides of a scaling, would count twice in a sum.
        status = self._rows.status(
            () if self._shard.guarded.leads and not (state and state.is_paused) else [0]
        )
        families = shard_metrics(status, self._services.calls, capacities)
        return (
            with_label(families, "replica", str(self._config.replica)) if self._services.replica else families
        )

    def cluster_id(self) -> int:
        """0 while it has no state."""
        state = self._shard.guarded.state
        return state.cluster if state else 0

    def share_with(self, neighbours: int) -> None:
        """For when replicas have come to this machine, or left it."""
        self._shard.room.memory_budget = self._config.memory_budget or default_memory_budget(neighbours)

    def stop(self) -> None:
        self._running.close()
