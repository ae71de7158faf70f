"""One shard, serving."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from prometheus_client.core import Metric

from embedps.v1 import control_pb2, shard_pb2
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
from embedps_server.rpc.metrics import CallMetrics, serve_metrics, shard_metrics
from embedps_server.rpc.socket_host import SocketHost
from embedps_server.shard.rows_service import RowsService
from embedps_server.shard.segments import Segments
from embedps_server.shard.shard import Shard
from embedps_server.shard.streams import MAX_STREAMS

# Shared memory may take this share of the memory budget, on top of it.
_SHARED_MEMORY_SHARE = 8


class _ControlService:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def Stage(self, change: control_pb2.Change, _context: Any) -> control_pb2.Work:
        return self._shard.stage(change)

    def Commit(self, change: control_pb2.Change, _context: Any) -> control_pb2.Work:
        return self._shard.commit(change)

    def WriteCheckpoint(self, request: control_pb2.WriteCheckpointRequest, _context: Any) -> control_pb2.Work:
        return self._shard.write_checkpoint(request)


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
            self._shard = Shard(config, budget, machine)
            stack.callback(self._shard.close)
            segments = Segments(budget // _SHARED_MEMORY_SHARE)
            stack.callback(segments.close)
            self._calls = CallMetrics()
            self._rows = RowsService(self._shard, segments, self._calls, config.security)
            stack.callback(serve_metrics(config.listener, self.metrics))
            # A socket is not encrypted.
            if config.security.cert_file is None:
                self._sockets = SocketHost(config.listener.host, config.listener.socket_port, self._rows)
                stack.callback(self._sockets.stop)
                self._rows.socket_offer, self._rows.read_key = self._sockets.offer, self._sockets.read_key
            host = Host(config.listener, config.security, MAX_STREAMS)
            host.start(
                [
                    (shard_pb2.DESCRIPTOR.services_by_name["Shard"], self._rows),
                    (control_pb2.DESCRIPTOR.services_by_name["ShardControl"], _ControlService(self._shard)),
                    *extra_services,
                ]
            )
            stack.callback(host.stop)
            stack.callback(self._rows.streams.close)
            self._running = stack.pop_all()

    def metrics(self) -> Iterator[Metric]:
        state = self._shard.guarded.state
        capacities = {key: table.capacity for key, table in state.tables.items()} if state else {}
        return shard_metrics(self._rows.GetStatus(shard_pb2.GetStatusRequest()), self._calls, capacities)

    def stop(self) -> None:
        self._running.close()
