"""One shard's share of one call, from its buffers to its reply."""

from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np

from embedps._errors import OutcomeUnknown, Unavailable
from embedps._limits import MAX_MESSAGE_BYTES
from embedps._transport import segments
from embedps._transport.link import Link, Session
from embedps._transport.retry import until
from embedps._transport.status import is_refusal
from embedps._wire.framing import pack, unpack
from embedps._wire.layout import Arrays
from embedps._wire.records import CallLayouts
from embedps.v1 import shard_pb2

# An attempt is given time to move its data at this rate.
_SLOWEST_BYTES_PER_SECOND = 20e6


class Part:
    """Fill `columns`, `send`, read `reply` and `reply_columns`. `release` then ends the arrays' life."""

    _session: Session | None = None
    _sequence = 0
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
        size = layouts.request.size(sizes)
        self._segment = None
        if link.segments is not None and size + reply_bytes >= segments.LEAST_BYTES:
            self._segment = link.segments.take(size + reply_bytes, deadline)
        self._data = np.empty(size, np.uint8) if self._segment is None else self._segment.memory[:size]
        self.columns = layouts.request.place(sizes, self._data, request.call.columns)
        # Whether an attempt went out that the shard did not refuse.
        self.maybe_applied = False
        self.reply: Any = None
        self.reply_columns: Arrays = []

    def send(self, deadline: float, between: Callable[[], None]) -> None:
        least = (len(self._data) + self._reply_bytes) / _SLOWEST_BYTES_PER_SECOND
        until(deadline, self.link.where, self._attempt, between, least)
        self._close_ticket()

    def _attempt(self, timeout: float) -> None:
        call, segment, size = self.request.call, self._segment, len(self._data)
        if self._changes and self._session is None:
            self._session = self.link.current_session(call.cluster, timeout)
            self._sequence = self._session.issue(call.ticket)
        if segment is not None:
            segment.turn += 1
            shared = call.shared
            shared.segment, shared.turn = segment.number, segment.turn
            shared.request_size = shared.reply_offset = size
        chunked = segment is None and max(size, self._reply_bytes) > MAX_MESSAGE_BYTES
        try:
            raw = self.link.send(
                self._method, pack(self.request, None if segment else self._data), chunked, timeout
            )
        except grpc.RpcError as failure:
            self._failed(failure)
            raise
        self.maybe_applied = True
        reply, data = unpack(shard_pb2.Reply, raw)
        if segment is not None and not len(data):
            data = segment.memory[size:]
        self.reply_columns = self._layouts.reply.read(reply.columns, data, len(call.tables))
        self.reply = reply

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
