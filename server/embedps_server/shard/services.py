"""A shard and the services on it, short of listening."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from embedps._core.errors import InvalidArgument, Unavailable
from embedps._core.jit import Bytes
from embedps._wire.framing import pack, parse, unpack
from embedps.v1 import control_pb2, replication_pb2, scaling_pb2, shard_pb2
from embedps_server.config import TENURE_HEADER, ShardConfig
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Service, takes_bytes
from embedps_server.rpc.metrics import CallMetrics
from embedps_server.shard.control import Control
from embedps_server.shard.replica.replica import Replica
from embedps_server.shard.rows_service import RowsService
from embedps_server.shard.segments import Segments
from embedps_server.shard.shard import Shard
from embedps_server.shard.succession.heir import Heir


def _check_tenure(control: Control, context: Any) -> None:
    control.check_tenure(int(dict(context.invocation_metadata()).get(TENURE_HEADER, 0)))


def _in_tenure(control: Control, method: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    def serve(request: Any, context: Any) -> Any:
        _check_tenure(control, context)
        return method(request)

    return serve


class _ControlService:
    def __init__(self, control: Control) -> None:
        in_tenure = partial(_in_tenure, control)
        self.Stage, self.Commit = in_tenure(control.stage), in_tenure(control.commit)
        self.WriteCheckpoint, self.Digest = in_tenure(control.write_checkpoint), in_tenure(control.digest)
        self.Recall = lambda _request, _context: control.recall()


class _SuccessionService:
    def __init__(self, control: Control, heir: Heir) -> None:
        self._source, self.Inherit = control.source, _in_tenure(control, heir.inherit)
        self.Sync, self.Retire = _in_tenure(control, control.sync), _in_tenure(control, control.retire)

    @takes_bytes
    def Bequeath(self, raw: bytes, _context: Any) -> bytes:
        return b"".join(pack(*self._source.bequeath(parse(scaling_pb2.BequeathRequest, raw))))


class _ReplicaService:
    """A shard that leads by itself has no `Replica` until it is first polled or shipped to."""

    def __init__(self, config: ShardConfig, shard: Shard, machine: Machine) -> None:
        self._config, self._shard, self._machine = config, shard, machine
        self._lock, self._is_stopping = threading.Lock(), False
        self.replica = None if shard.guarded.leads else Replica(config, shard, machine)

    def _required(self) -> Replica:
        with self._lock:
            if self.replica is None:
                if not self._shard.storage.durable:
                    raise InvalidArgument('with durability "none", a shard has no other replica')
                if self._is_stopping:
                    raise Unavailable("the replica is stopping")
                self.replica = Replica(self._config, self._shard, self._machine)
            return self.replica

    def Poll(self, request: replication_pb2.PollRequest, context: Any) -> replication_pb2.PollReply:
        if request.cluster:
            _check_tenure(self._shard.control, context)
        return self._required().poll(request)

    def receive(self, raw: bytes | Bytes) -> bytes:
        shipment, data = unpack(replication_pb2.Shipment, raw)
        return self._required().ship(shipment, data).SerializeToString()

    @takes_bytes
    def Ship(self, raw: bytes, _context: Any) -> bytes:
        receipt = self.receive(raw)
        self._required().apply_soon()
        return receipt

    def resign(self) -> None:
        with self._lock:
            self._is_stopping = True
        if self.replica is not None:
            self.replica.resign()


class ShardServices:
    def __init__(self, config: ShardConfig, memory_budget: int, segments: Segments, machine: Machine) -> None:
        self.shard = shard = Shard(config, memory_budget, machine)
        try:
            self._replication = replication = _ReplicaService(config, shard, machine)
        except BaseException:
            shard.close(snapshot=False)
            raise
        self.calls = CallMetrics()
        self.rows = RowsService(shard, segments, self.calls, config.security, replication.receive)
        succession = _SuccessionService(shard.control, Heir(config, shard, machine))
        self.all: list[Service] = [
            (shard_pb2.DESCRIPTOR.services_by_name["Shard"], self.rows),
            (control_pb2.DESCRIPTOR.services_by_name["ShardControl"], _ControlService(shard.control)),
            (scaling_pb2.DESCRIPTOR.services_by_name["Succession"], succession),
            (replication_pb2.DESCRIPTOR.services_by_name["Replica"], replication),
        ]

    @property
    def replica(self) -> Replica | None:
        return self._replication.replica

    def resign(self) -> None:
        """Before the port closes, which waits for the calls that wait for backups."""
        self._replication.resign()

    def close(self) -> None:
        self.resign()
        (self.replica or self.shard).close()
