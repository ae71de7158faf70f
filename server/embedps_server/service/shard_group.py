"""The coordinator's calls to all shards at once."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import grpc

from embedps._errors import Unavailable
from embedps._transport.channel import call_metadata, open_channel
from embedps._transport.status import error_from, is_refusal
from embedps.v1 import control_pb2_grpc, shard_pb2, shard_pb2_grpc
from embedps.v1.control_pb2 import Work
from embedps_server.service.config import Security, ShardAddress

_POLL_SECONDS = 0.25
_STATUS_TIMEOUT = 1.0
# No table has this incarnation, so the reply stays small.
_NO_TABLES = shard_pb2.GetStatusRequest(tables=[0])


class ShardGroup:
    def __init__(self, addresses: Sequence[ShardAddress], security: Security) -> None:
        self._names = [f"shard {index} at {each.address}" for index, each in enumerate(addresses)]
        self._channels = [
            open_channel(each.address, security.ca_file or security.cert_file) for each in addresses
        ]
        self._control = [control_pb2_grpc.ShardControlStub(channel) for channel in self._channels]
        self._rows = [shard_pb2_grpc.ShardStub(channel) for channel in self._channels]
        self._metadata = call_metadata(security.token)
        self._closed = threading.Event()
        # Grows whenever a shard is seen to move checkpoint bytes.
        self.progress = 0
        self._bytes_seen = [0] * len(addresses)

    def statuses(self) -> list[shard_pb2.ShardStatus | None]:
        """None for a shard that does not answer."""
        calls = [stub.GetStatus.future(_NO_TABLES, _STATUS_TIMEOUT, self._metadata) for stub in self._rows]
        return [None if call.exception() else call.result() for call in calls]

    def call(self, method: str, request: Any, patience: float) -> Work:
        """Repeat a call until every shard has answered, or none has advanced for `patience` seconds."""
        total, finished = Work(), threading.Event()
        calls: dict[int, Any] = dict.fromkeys(range(len(self._names)))
        problems: dict[int, str] = {}
        deadline, failures = time.monotonic() + patience, 0

        def wake_on_success(call: Any) -> None:
            # A failure waits for the next poll, which paces the retries.
            if call.code() == grpc.StatusCode.OK:
                finished.set()

        try:
            while calls:
                for index in [index for index, call in calls.items() if call is None]:
                    calls[index] = getattr(self._control[index], method).future(
                        request, metadata=self._metadata
                    )
                    calls[index].add_done_callback(wake_on_success)
                # Work that keeps failing and starting again is no progress.
                if not finished.wait(_POLL_SECONDS) and not failures and self._advanced():
                    deadline = time.monotonic() + patience
                finished.clear()
                failures += self._collect(calls, problems, total)
                if calls and (time.monotonic() > deadline or self._closed.is_set()):
                    causes = (
                        problems.get(index, f"{self._names[index]}: no answer in time") for index in calls
                    )
                    raise Unavailable("; ".join(causes), tuple(calls))
        finally:
            for call in filter(None, calls.values()):
                call.cancel()
        return total

    def _collect(self, calls: dict[int, Any], problems: dict[int, str], total: Work) -> int:
        """Take in the answers so far. Returns how many shards tried the work and failed."""
        failures = 0
        for index, call in list(calls.items()):
            if not call.done():
                continue
            try:
                work = call.result()
            except grpc.RpcError as failure:
                error = error_from(failure, self._names[index])
                if not isinstance(error, Unavailable):
                    raise error from None
                calls[index], problems[index] = None, str(error)
                failures += is_refusal(failure)
            else:
                del calls[index]
                total.rows += work.rows
                total.bytes += work.bytes
                total.dropped += work.dropped
        return failures

    def _advanced(self) -> bool:
        before = self.progress
        for index, status in enumerate(self.statuses()):
            if status is not None:
                self.progress += max(status.checkpoint_bytes - self._bytes_seen[index], 0)
                self._bytes_seen[index] = status.checkpoint_bytes
        return self.progress > before

    def interrupt(self) -> None:
        self._closed.set()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
