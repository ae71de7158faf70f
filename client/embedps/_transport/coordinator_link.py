"""The client's side of the coordinator: questions, and changes that take a while."""

import ipaddress
import math
from collections.abc import Callable
from typing import Any

import grpc

from embedps._core.errors import StorageUnavailable, Unavailable
from embedps._transport.retry import Deadline, until
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps._wire.channel import Renewal, call_metadata
from embedps._wire.grpc_errors import is_refusal
from embedps.v1 import coordinator_pb2, coordinator_pb2_grpc

# Where there are several, one that is silent for so long makes way for the next.
_TURN_SECONDS = 3.0
_MOST_REMEMBERED = 32
# For so long after the one in charge has failed this client, a standby passes its calls on.
_SHUNNED_SECONDS = 10.0
# It reads every manifest, which may take longer.
_SLOW_METHOD = "ListCheckpoints"


class CoordinatorLink:
    """To whichever of them answers: those that the user named, and those that these tell of."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._settings, self._runtime = settings, runtime
        self._metadata = call_metadata(settings.token)
        self._renewal = Renewal(runtime.clock)
        self._closed = False
        self._named = self._addresses = settings.address.split(",")
        self.address = self._named[0]
        self._failed_at: dict[str, float] = {}
        self.is_local = all(map(_is_loopback, self._named))
        # Each opens at its first use.
        self._channels: dict[str, tuple[grpc.Channel, Any]] = {}
        self._connect(self.address)

    def _connect(self, address: str) -> None:
        channel = self._runtime.open_channel(address, self._settings.ca_file)
        self._channels[address] = channel, coordinator_pb2_grpc.CoordinatorStub(channel)

    def where(self) -> str:
        return f"coordinator at {self._settings.address}"

    def learn(self, cluster: coordinator_pb2.Cluster) -> None:
        # Behind published ports, their own names mean nothing here.
        if cluster.coordinators and not (self.is_local and not _is_loopback(cluster.coordinators[0])):
            in_charge, now = cluster.coordinators[0], self._runtime.clock.monotonic()
            if now - self._failed_at.get(in_charge, -math.inf) >= _SHUNNED_SECONDS:
                self.address = in_charge
            # Those that are missing now may only be cut off for a while.
            earlier = self._addresses[:_MOST_REMEMBERED]
            self._addresses = list(dict.fromkeys([*cluster.coordinators, *self._named, *earlier]))

    def _attempt(self, address: str, method: str, request: Any, timeout: float) -> Any:
        if self._closed:
            raise ValueError("the channel is closed")
        if address not in self._channels:
            self._connect(address)
        addresses = self._addresses
        if len(addresses) > 1 and method != _SLOW_METHOD:
            timeout = min(timeout, _TURN_SECONDS)
        try:
            return getattr(self._channels[address][1], method)(request, timeout, self._metadata)
        except grpc.RpcError as failure:
            if not self._closed and self._renewal.is_due(failure):
                self._connect(address)
            if address == self.address and not is_refusal(failure):
                self._failed_at[address] = self._runtime.clock.monotonic()
                position = addresses.index(address) if address in addresses else -1
                self.address = addresses[(position + 1) % len(addresses)]
            raise

    def send(self, method: str, request: Any, timeout: float) -> Any:
        """One attempt."""
        return self._runtime.threads.uninterrupted(self._attempt, self.address, method, request, timeout)

    def ask(self, method: str, request: Any, deadline: Deadline) -> Any:
        return until(deadline, self.where, lambda timeout: self.send(method, request, timeout))

    def change(
        self,
        method: str,
        request: Any,
        cluster: int,
        on_progress: Callable[[coordinator_pb2.Operation], None] | None = None,
    ) -> coordinator_pb2.Operation:
        """Ask until it is done, or has made no progress for the timeout. The same request resumes it."""
        clock, timeout, attempt = self._runtime.clock, self._settings.timeout, request.attempt
        attempt.id = attempt.id or self._runtime.random.randbytes(16).hex()
        # The coordinator gives up a little sooner, so that its error can name the shard at fault.
        attempt.cluster, attempt.timeout = cluster, 0.75 * timeout
        deadline, progress, failed = Deadline(clock, timeout), None, False
        problem = f"{self.where()}: {method} made no progress for {timeout:g} s"

        def ask_once(seconds: float) -> Any:
            nonlocal problem, failed
            try:
                return self.send(method, request, seconds)
            except grpc.RpcError as failure:
                if failure.code() == Unavailable.status:
                    problem = f"{self.where()}: {failure.details()}"
                    failed |= progress is not None and is_refusal(failure)
                raise

        try:
            while not (operation := until(deadline, self.where, ask_once)).done:
                if on_progress is not None:
                    on_progress(operation)
                # Work that starts again after it failed is no progress.
                if operation.progress != progress and not failed:
                    deadline = deadline if progress is None else Deadline(clock, timeout)
                    progress = operation.progress
                if deadline.left() < 0:
                    if operation.HasField("scaling"):
                        scaling = operation.scaling
                        problem += f"; a scaling is {scaling.phase}: {scaling.problem}".removesuffix(": ")
                    break
            else:
                return operation
        except StorageUnavailable:
            # Or the coordinator would answer a retry from memory, though the storage may be mended.
            attempt.round += 1
            raise
        except Unavailable:
            pass
        raise Unavailable(problem)

    def close(self) -> None:
        self._closed = True
        for channel, _ in list(self._channels.values()):
            channel.close()


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
