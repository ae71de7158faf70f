"""The client's side of the coordinator: questions, and changes that take a while."""

from typing import Any

import grpc

from embedps._core.errors import StorageUnavailable, Unavailable
from embedps._transport.retry import Deadline, until
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps._wire.channel import Renewal, call_metadata, open_channel
from embedps._wire.grpc_errors import is_refusal
from embedps.v1 import coordinator_pb2, coordinator_pb2_grpc


class CoordinatorLink:
    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._settings, self._runtime = settings, runtime
        self._metadata = call_metadata(settings.token)
        self._renewal = Renewal(runtime.clock)
        self._closed = False
        self._connect()

    def _connect(self) -> None:
        self._channel = open_channel(self._settings.address, self._settings.ca_file)
        self._stub = coordinator_pb2_grpc.CoordinatorStub(self._channel)

    def where(self) -> str:
        return f"coordinator at {self._settings.address}"

    def send(self, method: str, request: Any, timeout: float) -> Any:
        """One attempt."""
        call = getattr(self._stub, method)
        try:
            return self._runtime.threads.uninterrupted(call, request, timeout, self._metadata)
        except grpc.RpcError as failure:
            if not self._closed and self._renewal.is_due(failure):
                self._runtime.threads.uninterrupted(self._connect)
            raise

    def ask(self, method: str, request: Any, deadline: Deadline) -> Any:
        return until(deadline, self.where, lambda timeout: self.send(method, request, timeout))

    def change(self, method: str, request: Any, cluster: int) -> coordinator_pb2.Operation:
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
                # Work that starts again after it failed is no progress.
                if operation.progress != progress and not failed:
                    deadline = deadline if progress is None else Deadline(clock, timeout)
                    progress = operation.progress
                if deadline.left() < 0:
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
        self._channel.close()
