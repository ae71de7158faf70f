"""One shard, serving."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from prometheus_client.core import Metric

from embedps.v1 import control_pb2, shard_pb2
from embedps_server.durability.shard import Shard
from embedps_server.service.config import ShardConfig
from embedps_server.service.hosting import Host, Service
from embedps_server.service.metrics import CallMetrics, serve_metrics, shard_metrics
from embedps_server.service.process import default_memory_budget, keep_freed_pages
from embedps_server.service.rows_service import RowsService
from embedps_server.service.segments import Segments
from embedps_server.service.streams import MAX_STREAMS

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

    def __init__(self, config: ShardConfig, extra_services: Sequence[Service] = ()) -> None:
        keep_freed_pages()
        budget = config.memory_budget or default_memory_budget(config.neighbours)
        with ExitStack() as stack:
            self._shard = Shard(config, budget)
            stack.callback(self._shard.close)
            segments = Segments(budget // _SHARED_MEMORY_SHARE)
            stack.callback(segments.close)
            self._calls = CallMetrics()
            self._rows = RowsService(config, self._shard, segments, self._calls)
            stack.callback(serve_metrics(config.listener, self._metrics))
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

    def _metrics(self) -> Iterator[Metric]:
        state = self._shard.state
        capacities = {key: table.capacity for key, table in state.tables.items()} if state else {}
        return shard_metrics(self._rows.GetStatus(shard_pb2.GetStatusRequest()), self._calls, capacities)

    def stop(self) -> None:
        self._running.close()
