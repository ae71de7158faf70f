"""One shard's share of one call, from its buffers to its reply."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from embedps._errors import OutcomeUnknown, Unavailable
from embedps._jit import Bytes
from embedps._limits import MAX_MESSAGE_BYTES
from embedps._transport import segments
from embedps._transport.link import Link, Session
from embedps._transport.retry import first_allowance, until
from embedps._transport.status import is_refusal
from embedps._transport.streams import Stream, StreamPool
from embedps._wire.framing import Payload, pack, unpack
from embedps._wire.layout import Arrays
from embedps._wire.records import CallLayouts
from embedps.v1 import shard_pb2

# An attempt is given time to move its data at this rate.
_SLOWEST_BYTES_PER_SECOND = 20e6


class Part:
    """Fill `columns`, `send`, read `reply` and `reply_columns`. `release` then ends the arrays' life."""

    _session: Session | None = None
    _sequence = 0
    _segment: segments.Segment | None
    _payload: Payload | None = None
    _begun: tuple[StreamPool, Stream] | None = None
    released = False

    def __init__(
        self,
        link: Link,
        method: str,
        request: Any,
        layouts: CallLayouts,
        sizes: Sequence[int],
        reply_bytes: int,
        changes: bool,
        deadline: float,
    ) -> None:
        self.link, self._method, self.request, self._layouts = link, method, request, layouts
        self._changes, self._reply_bytes = changes, reply_bytes
        plan = layouts.request.plan(sizes)
        size, self._segment = plan.size, None
        if link.segments is not None and size + reply_bytes >= segments.LEAST_BYTES:
            self._segment = link.segments.take(size + reply_bytes, deadline)
        if self._segment is None:
            self._payload = Payload(size)
            self._data = self._payload.data
        else:
            self._data = self._segment.memory[:size]
        self.columns = plan.place(self._data, request.call)
        self._least_seconds = (size + reply_bytes) / _SLOWEST_BYTES_PER_SECOND
        # Whether an attempt went out that the shard did not refuse.
        self.maybe_applied = False
        # The stream's failure, until `send` has dealt with it.
        self._unreported: list[grpc.RpcError] = []
        self.reply: Any = None
        self.reply_columns: Arrays = []

    def begin(self, deadline: float) -> None:
        """Make the first attempt on a stream, if that is possible, without waiting. `collect` must follow."""
        pool, session = self.link.streams.get(self._method), self._session or self.link.session
        if pool is None or (self._changes and session is None) or self._chunked():
            return
        left = deadline - time.monotonic()
        if stream := pool.take(min(left, first_allowance(left, self._least_seconds))):
            self._begun = pool, stream
            stream.send(b"".join(self._pack(session)))

    def collect(self) -> None:
        """Wait for the attempt that `begin` made. If it failed, `send` goes on from there."""
        if self._begun is None:
            return
        (pool, stream), self._begun = self._begun, None
        if (raw := stream.receive()) is not None:
            self._read(raw)
            pool.give_back(stream, self.reply.last)
        elif (failure := stream.failure()) is not None:
            self._unreported.append(failure)

    def send(self, deadline: float, between: Callable[[], None]) -> None:
        until(deadline, self.link.where, self._attempt, between, self._least_seconds)

    def _attempt(self, timeout: float) -> None:
        session = self._session
        if self._changes and session is None:
            session = self.link.current_session(self.request.call.cluster, timeout)
        try:
            if self._unreported:
                raise self._unreported.pop()
            raw = self.link.send(self._method, self._pack(session), self._chunked(), timeout)
        except grpc.RpcError as failure:
            self._failed(failure)
            raise
        self._read(raw)

    def _chunked(self) -> bool:
        return self._segment is None and max(len(self._data), self._reply_bytes) > MAX_MESSAGE_BYTES

    def _pack(self, session: Session | None) -> list[Any]:
        request, segment = self.request, self._segment
        if self._changes and self._session is None and session is not None:
            self._session, self._sequence = session, session.issue(request.call.ticket)
        if segment is None:
            return pack(request, self._data) if self._payload is None else self._payload.pack(request)
        segment.turn += 1
        shared = request.call.shared
        shared.segment, shared.turn = segment.number, segment.turn
        shared.request_size = shared.reply_offset = len(self._data)
        return pack(request, None)

    def _read(self, raw: bytes | Bytes) -> None:
        self.maybe_applied = True
        reply, data = unpack(shard_pb2.Reply, raw)
        if self._segment is not None and not len(data):
            data = self._segment.memory[len(self._data) :]
        self.reply_columns = self._layouts.reply.read(reply.columns, data, len(self.request.call.tables))
        self.reply = reply
        self._close_ticket()

    def _failed(self, failure: Any) -> None:
        # The shard may yet act on this attempt, so its segment is never used again. The request's bytes
        # stay in it untouched, and go out in the next message.
        self._segment = None
        self.request.call.ClearField("shared")
        refused = is_refusal(failure)
        if self.link.segments is not None and failure.code() == grpc.StatusCode.UNAVAILABLE:
            self.link.segments.reset()
        if refused and failure.code() == OutcomeUnknown.status:
            self.link.session = None
            if not self.maybe_applied:
                # The shard forgot us while we were idle. Nothing is in doubt, so start a new session.
                self._close_ticket()
                raise Unavailable(f"{self.link.where()}: it keeps forgetting this client") from None
        self.maybe_applied |= not refused

    def _close_ticket(self) -> None:
        if self._session is not None:
            self._session.pending.discard(self._sequence)
            self._session = None

    def release(self) -> None:
        self.released = True
        self._close_ticket()
        segment, self._segment = self._segment, None
        if segment is not None and self.reply is not None and self.link.segments is not None:
            self.link.segments.give_back(segment)

    # A call that timed out keeps its number for as long as its error can still retry it.
    __del__ = _close_ticket
