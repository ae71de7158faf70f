"""`Shards` over gRPC: the coordinator's calls to all of them at once."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from embedps._core.errors import Error, Unavailable
from embedps._wire.channel import Metadata, Renewal, call_metadata
from embedps._wire.grpc_errors import error_from, is_refusal
from embedps.v1 import control_pb2, replication_pb2, scaling_pb2, shard_pb2
from embedps.v1.control_pb2 import Work
from embedps_server.config import TENURE_HEADER, Security
from embedps_server.coordinator.shards import Method, PrimaryChanged, total_of
from embedps_server.machine.machine import Machine

_POLL_SECONDS = 0.25
_STATUS_TIMEOUT = 1.0
_WIND_DOWN_SECONDS = 2.0
# No table has this incarnation, so the reply stays small.
_NO_TABLES = shard_pb2.GetStatusRequest(tables=[0])
_METHODS: dict[str, tuple[str, Any, Any]] = {
    method.name: (
        f"/{service.full_name}/{method.name}",
        GetMessageClass(method.input_type),
        GetMessageClass(method.output_type),
    )
    for module in (control_pb2, replication_pb2, scaling_pb2, shard_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def _callable(channel: grpc.Channel, method: str) -> Any:
    path, request, reply = _METHODS[method]
    return channel.unary_unary(path, request.SerializeToString, reply.FromString)


class _Answers:
    """What the shards have said to one call."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._works: list[Work] = []
        # For each shard that has not done the work, why.
        self.missing = {index: f"{name}: no answer in time" for index, name in enumerate(names)}
        # The first that asking again would not cure.
        self.error: Error | None = None
        # Whether a shard has tried the work, and said to ask again.
        self.work_failed = False

    def ask_at(self, index: int, name: str) -> None:
        if name != self.names[index]:
            self.names[index], self.missing[index] = name, f"{name}: no answer in time"

    def add(self, index: int, call: Any) -> None:
        try:
            work = call.result()
        except grpc.RpcError as failure:
            error = error_from(failure, self.names[index])
            self.missing[index] = str(error)
            if type(error) is Unavailable:
                self.work_failed |= is_refusal(failure)
            else:
                self.error = self.error or error
        else:
            del self.missing[index]
            self._works.append(work)

    def total(self) -> Work:
        if self.missing:
            raise self.error or Unavailable("; ".join(self.missing.values()), tuple(self.missing))
        return total_of(self._works)


class GrpcShards:
    """Those of one epoch."""

    def __init__(
        self, count: int, address_of: Callable[[int], str], security: Security, machine: Machine
    ) -> None:
        """`address_of` takes a seat."""
        self._clock, self._threads = machine.clock, machine.threads
        self._open_channel, self._trusted = machine.open_channel, security.trusted
        self._count, self._address_of = count, address_of
        # A shard's term and primary, or None while it has none.
        self.serving: Callable[[int], tuple[int, int] | None] = lambda _shard: (0, 0)
        self.seats: Callable[[], Sequence[int]] = lambda: range(count)
        self.tenure: Callable[[], int] = lambda: 0
        # Guards the two below, and is held while a future starts: gRPC raises on a channel that is closed.
        self._lock = threading.Lock()
        # By seat, with its address.
        self._channels: dict[int, tuple[str, grpc.Channel]] = {}
        self._closed = False
        self._renewals: defaultdict[int, Renewal] = defaultdict(lambda: Renewal(machine.clock))
        self._metadata = call_metadata(security.token)
        self._interrupted = False
        self.progress = 0
        self._bytes_seen: defaultdict[int, int] = defaultdict(int)

    def notice_moves(self) -> None:
        """Calls that wait on a shard's former node end, and are sent again."""
        with self._lock:
            for seat, (address, _) in list(self._channels.items()):
                if address != self._address_of(seat):
                    self._disconnect(seat)

    def _disconnect(self, seat: int) -> None:
        if seat in self._channels:
            self._channels.pop(seat)[1].close()

    def _name(self, seat: int) -> str:
        return f"shard {seat % self._count} at {self._address_of(seat) or 'no address yet'}"

    def _method(self, seat: int, method: str, address: str | None = None) -> Any:
        """Under the lock."""
        if self._closed or not (address := self._address_of(seat) if address is None else address):
            raise Unavailable(self._name(seat))
        if seat not in self._channels or self._channels[seat][0] != address:
            self._disconnect(seat)
            self._channels[seat] = address, self._open_channel(address, self._trusted)
        return _callable(self._channels[seat][1], method)

    def _headers(self) -> Metadata:
        return (*self._metadata, (TENURE_HEADER, str(self.tenure())))

    def _begin(self, seat: int, method: str, request: Any, timeout: float | None) -> Any:
        with self._lock:
            return self._method(seat, method).future(request, timeout, self._headers())

    def _failed(self, seat: int, failure: Any) -> Error:
        if self._renewals[seat].is_due(failure):
            with self._lock:
                self._disconnect(seat)
        return error_from(failure, self._name(seat))

    def ask(self, seat: int, method: str, request: Any, timeout: float, address: str) -> Any:
        """One attempt. It costs less than a future, for which gRPC starts a thread."""
        with self._lock:
            call = self._method(seat, method, address)
        try:
            return call(request, timeout, self._headers())
        except grpc.RpcError as failure:
            raise self._failed(seat, failure) from None
        except ValueError:
            raise Unavailable(f"{self._name(seat)}: its channel was closed") from None

    def ask_at(self, address: str, method: str, request: Any, timeout: float) -> Any:
        """One attempt at a replica that has no seat."""
        with self._open_channel(address, self._trusted) as channel:
            try:
                return _callable(channel, method)(request, timeout, self._headers())
            except grpc.RpcError as failure:
                raise error_from(failure, address) from None

    def ask_all(self, method: str, requests: Mapping[int, Any], timeout: float) -> dict[int, Any]:
        """One attempt at each of these seats. Errors are returned."""
        answers: dict[int, Any] = {}
        for seat, request in requests.items():
            try:
                answers[seat] = self._begin(seat, method, request, timeout)
            except Unavailable as error:
                answers[seat] = error
        for seat, call in answers.items():
            if not isinstance(call, Error):
                answers[seat] = self._failed(seat, call) if call.exception() else call.result()
        return answers

    def ask_primaries(self, method: str, request: Any, timeout: float) -> dict[int, Any]:
        """As `ask_all`, in the order of the shards. It asks none unless each has a primary."""
        seats = []
        for shard in range(self._count):
            if (serving := self.serving(shard)) is None:
                raise Unavailable(f"{self._name(shard)} has no primary")
            seats.append(serving[1] * self._count + shard)
        return self.ask_all(method, dict.fromkeys(seats, request), timeout)

    def _statuses_by_seat(self) -> dict[int, Any]:
        return self.ask_all("GetStatus", dict.fromkeys(self.seats(), _NO_TABLES), _STATUS_TIMEOUT)

    def statuses(self) -> list[shard_pb2.ShardStatus | None]:
        return [None if isinstance(each, Error) else each for each in self._statuses_by_seat().values()]

    def call(self, method: Method, request: Any, patience: float) -> Work:
        """Shards that are away or busy are asked again at every poll."""
        now, answers = self._clock.monotonic, _Answers(list(map(self._name, range(self._count))))
        calls: dict[int, Any] = {}
        # By shard, the term and the replica that were last asked.
        asked: dict[int, tuple[int, int]] = {}
        ended: deque[tuple[int, Any]] = deque()

        def wake(index: int, call: Any) -> None:
            ended.append((index, call))
            self._threads.wake()

        def send() -> None:
            for index in sorted(answers.missing):
                if (serving := self.serving(index)) is None:
                    continue
                if asked.setdefault(index, serving) != serving:
                    if method == "WriteCheckpoint":
                        raise PrimaryChanged(f"shard {index} has another primary")
                    asked[index], answers.work_failed = serving, False
                    if index in calls:
                        calls.pop(index).cancel()
                if index not in calls:
                    answers.ask_at(index, self._name(seat := serving[1] * self._count + index))
                    with contextlib.suppress(Unavailable):
                        calls[index] = self._begin(seat, method, request, None)
                        calls[index].add_done_callback(partial(wake, index))

        last_progress = last_poll = now()
        try:
            send()
            # After an error, work that is under way ends first, or it would outlast the clearing up.
            while calls if answers.error else answers.missing:
                limit = min(patience, _WIND_DOWN_SECONDS) if answers.error else patience
                if self._threads.wait(lambda: ended, last_poll + _POLL_SECONDS - now()):
                    index, call = ended.popleft()
                    if calls.get(index) is call:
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
        for seat, status in self._statuses_by_seat().items():
            if not isinstance(status, Error):
                self.progress += max(status.checkpoint_bytes - self._bytes_seen[seat], 0)
                self._bytes_seen[seat] = status.checkpoint_bytes
        return self.progress > before

    def interrupt(self) -> None:
        """Have calls give up at their next poll."""
        self._interrupted = True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for seat in list(self._channels):
                self._disconnect(seat)
