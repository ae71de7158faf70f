"""A shard and the services on it, short of listening."""

from collections.abc import Callable
from typing import Any

from embedps._core.jit import Bytes
from embedps._wire.framing import unpack
from embedps.v1 import control_pb2, replication_pb2, shard_pb2
from embedps_server.config import TENURE_HEADER, ShardConfig
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Service, takes_bytes
from embedps_server.rpc.metrics import CallMetrics
from embedps_server.shard.control import Control
from embedps_server.shard.replica.replica import Replica
from embedps_server.shard.rows_service import RowsService
from embedps_server.shard.segments import Segments
from embedps_server.shard.shard import Shard


def _check_tenure(control: Control, context: Any) -> None:
    control.check_tenure(int(dict(context.invocation_metadata()).get(TENURE_HEADER, 0)))


class _ControlService:
    def __init__(self, control: Control) -> None:
        def in_tenure(method: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
            def serve(request: Any, context: Any) -> Any:
                _check_tenure(control, context)
                return method(request)

            return serve

        self.Stage, self.Commit = in_tenure(control.stage), in_tenure(control.commit)
        self.WriteCheckpoint, self.Digest = in_tenure(control.write_checkpoint), in_tenure(control.digest)
        self.Recall = lambda _request, _context: control.recall()


class _ReplicaService:
    def __init__(self, shard: Shard, replica: Replica) -> None:
        self._shard, self._replica = shard, replica

    def Poll(self, request: replication_pb2.PollRequest, context: Any) -> replication_pb2.PollReply:
        if request.cluster:
            _check_tenure(self._shard.control, context)
        return self._replica.poll(request)

    def receive(self, raw: bytes | Bytes) -> bytes:
        return self._replica.ship(*unpack(replication_pb2.Shipment, raw)).SerializeToString()

    @takes_bytes
    def Ship(self, raw: bytes, _context: Any) -> bytes:
        receipt = self.receive(raw)
        self._replica.apply_soon()
        return receipt


class ShardServices:
    def __init__(self, config: ShardConfig, memory_budget: int, segments: Segments, machine: Machine) -> None:
        self.shard = shard = Shard(config, memory_budget, machine)
        self.calls = CallMetrics()
        self.rows = RowsService(shard, segments, self.calls, config.security)
        self.all: list[Service] = [
            (shard_pb2.DESCRIPTOR.services_by_name["Shard"], self.rows),
            (control_pb2.DESCRIPTOR.services_by_name["ShardControl"], _ControlService(shard.control)),
        ]
        self.replica: Replica | None = None
        if config.replicas > 1:
            try:
                self.replica = Replica(config, shard, machine)
            except BaseException:
                shard.close(snapshot=False)
                raise
            service = _ReplicaService(shard, self.replica)
            self.rows.receive_shipment = service.receive
            self.all.append((replication_pb2.DESCRIPTOR.services_by_name["Replica"], service))

    def resign(self) -> None:
        """Before the port closes, which waits for the calls that wait for backups."""
        if self.replica is not None:
            self.replica.resign()

    def close(self) -> None:
        (self.replica or self.shard).close()
