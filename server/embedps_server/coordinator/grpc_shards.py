"""`Shards` over gRPC: the coordinator's calls to all of them at once."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc

from embedps._core.errors import Error, Unavailable
from embedps._wire.channel import Renewal, call_metadata, open_channel
from embedps._wire.grpc_errors import error_from, is_refusal
from embedps.v1 import control_pb2_grpc, shard_pb2, shard_pb2_grpc
from embedps.v1.control_pb2 import Work
from embedps_server.config import Security, ShardAddress
from embedps_server.coordinator.shards import Method
from embedps_server.machine.machine import Machine

_POLL_SECONDS = 0.25
_STATUS_TIMEOUT = 1.0
_WIND_DOWN_SECONDS = 2.0
# No table has this incarnation, so the reply stays small.
_NO_TABLES = shard_pb2.GetStatusRequest(tables=[0])


class _Answers:
    """What the shards have said to one call."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._sum = names, Work()
        # For each shard that has not done the work, why.
        self.missing = {index: f"{name}: no answer in time" for index, name in enumerate(names)}
        # The first that asking again would not cure.
        self.error: Error | None = None
        # Whether a shard has tried the work, and said to ask again.
        self.work_failed = False

    def add(self, index: int, call: Any) -> None:
        try:
            work = call.result()
        except grpc.RpcError as failure:
            error = error_from(failure, self._names[index])
            self.missing[index] = str(error)
            if type(error) is Unavailable:
                self.work_failed |= is_refusal(failure)
            else:
                self.error = self.error or error
        else:
            del self.missing[index]
            self._sum.rows += work.rows
            self._sum.bytes += work.bytes
            self._sum.dropped += work.dropped

    def total(self) -> Work:
        if self.missing:
            raise self.error or Unavailable("; ".join(self.missing.values()), tuple(self.missing))
        return self._sum


class GrpcShards:
    def __init__(self, addresses: Sequence[ShardAddress], security: Security, machine: Machine) -> None:
        self._clock, self._threads = machine.clock, machine.threads
        self._ca_file = security.ca_file or security.cert_file
        # Guards the three below, and is held while a call starts: gRPC raises on a channel that is closed.
        self._lock = threading.Lock()
        self.addresses = tuple(addresses)
        self._channels = [open_channel(each.address, self._ca_file) for each in addresses]
        self._closed = False
        self._renewals = [Renewal(machine.clock) for _ in addresses]
        self._metadata = call_metadata(security.token)
        self._interrupted = False
        self.progress = 0
        self._bytes_seen = [0] * len(addresses)

    def relocate(self, addresses: Sequence[ShardAddress]) -> None:
        """Calls that wait on a shard's former node end, and are sent again."""
        with self._lock:
            former, self.addresses = self.addresses, tuple(addresses)
            for index, (old, new) in enumerate(zip(former, addresses, strict=True)):
                if new.address != old.address:
                    self._reconnect(index)

    def _reconnect(self, index: int) -> None:
        if not self._closed:
            self._channels[index].close()
            self._channels[index] = open_channel(self.addresses[index].address, self._ca_file)

    def statuses(self) -> list[shard_pb2.ShardStatus | None]:
        with self._lock:
            stubs = map(shard_pb2_grpc.ShardStub, self._channels)
            calls = [stub.GetStatus.future(_NO_TABLES, _STATUS_TIMEOUT, self._metadata) for stub in stubs]
        for index, call in enumerate(calls):
            if call.exception() and self._renewals[index].is_due(call):
                with self._lock:
                    self._reconnect(index)
        return [None if call.exception() else call.result() for call in calls]

    def call(self, method: Method, request: Any, patience: float) -> Work:
        """Shards that are away or busy are asked again at every poll."""
        names = [f"shard {index} at {each.address}" for index, each in enumerate(self.addresses)]
        now, answers = self._clock.monotonic, _Answers(names)
        calls: dict[int, Any] = {}
        ended: deque[int] = deque()

        def wake(index: int, _call: Any) -> None:
            ended.append(index)
            self._threads.wake()

        def send() -> None:
            for index in sorted(answers.missing.keys() - calls.keys()):
                with self._lock:
                    stub = control_pb2_grpc.ShardControlStub(self._channels[index])
                    calls[index] = getattr(stub, method).future(request, metadata=self._metadata)
                calls[index].add_done_callback(partial(wake, index))

        last_progress = last_poll = now()
        try:
            send()
            # After an error, work that is under way ends first, or it would outlast the clearing up.
            while calls if answers.error else answers.missing:
                limit = min(patience, _WIND_DOWN_SECONDS) if answers.error else patience
                if self._threads.wait(lambda: ended, last_poll + _POLL_SECONDS - now()):
                    index = ended.popleft()
                    answers.add(index, calls.pop(index))
                    continue
                # Work that keeps failing and starting again is no progress.
                if not answers.work_failed and self._advanced():
                    last_progress = now()
                if not ended and (now() > last_progress + limit or self._interrupted):
                    break
                last_poll = now()
                if not answers.error:
                    send()
        finally:
            for call in calls.values():
                call.cancel()
        return answers.total()

    def _advanced(self) -> bool:
        before = self.progress
        for index, status in enumerate(self.statuses()):
            if status is not None:
                self.progress += max(status.checkpoint_bytes - self._bytes_seen[index], 0)
                self._bytes_seen[index] = status.checkpoint_bytes
        return self.progress > before

    def interrupt(self) -> None:
        """Have calls give up at their next poll."""
        self._interrupted = True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in self._channels:
                channel.close()
