"""What one call asks of one shard, from its request to its reply."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import grpc
import numpy as np

from embedps._core.clock import Clock
from embedps._core.errors import Error, OutcomeUnknown, Unavailable
from embedps._core.jit import Bytes
from embedps._core.limits import MAX_MESSAGE_BYTES, MAX_SOCKET_MESSAGE_BYTES
from embedps._transport import segments
from embedps._transport.link import Link
from embedps._transport.retry import Deadline, first_allowance, until
from embedps._transport.session import Session
from embedps._transport.sockets import Socket, SocketPool
from embedps._transport.transfers import Transfer, run_transfers
from embedps._wire.framing import pack, unpack
from embedps._wire.grpc_errors import is_refusal
from embedps._wire.layout import Columns, Layout
from embedps.v1 import shard_pb2

# An attempt is given time to move its data at this rate.
_SLOWEST_BYTES_PER_SECOND = 20e6


class ShardCall:
    """`try_sockets` or `send`, then read `reply` and `reply_columns`. `release` ends those arrays' life.

    Ctrl-C may cut `try_sockets` short anywhere, and leave a `send` running in its thread. Another `send`
    then goes on from there, under the same ticket.
    """

    reply: Any = None
    reply_columns: Columns
    # Whether an attempt went out that the shard did not refuse.
    maybe_applied = False
    released = False
    # The one that issued its ticket.
    _session: Session | None = None
    _segment: segments.Segment | None = None
    # From the start of an attempt on a socket until its outcome has been dealt with.
    _transfer: Transfer | None = None
    # Once a socket has failed this call, gRPC repeats it.
    _avoids_sockets = False

    def __init__(
        self,
        link: Link,
        method: str,
        request: Any,
        data: list[Any],
        reply_layout: Layout,
        reply_bytes: int,
        changes: bool,
        deadline: Deadline,
    ) -> None:
        """`data` is flat byte buffers that must not change. `reply_bytes` bounds the reply's data."""
        self.link, self.method, self.request, self.changes = link, method, request, changes
        self._data, self._reply_layout, self._reply_bytes = data, reply_layout, reply_bytes
        self._size = size = sum(map(len, data))
        self._sending = threading.Lock()
        if link.segments is not None and size + reply_bytes >= segments.LEAST_BYTES:
            self._segment = link.segments.take(data, reply_bytes, deadline)

    def copy_data(self) -> None:
        """For data that its owner may change before the last attempt."""
        self._data = [b"".join(self._data)]

    def request_columns(self, layout: Layout) -> Columns:
        """A copy of the data, as it was sent."""
        call = self.request.call
        return layout.read(call.columns, np.frombuffer(b"".join(self._data), np.uint8), len(call.tables))

    @property
    def least_seconds(self) -> float:
        return (self._size + self._reply_bytes) / _SLOWEST_BYTES_PER_SECOND

    def _message_bytes(self) -> int:
        return 0 if self._segment is not None else max(self._size, self._reply_bytes)

    def _sockets(self) -> SocketPool | None:
        fits = not self._avoids_sockets and self._message_bytes() <= MAX_SOCKET_MESSAGE_BYTES
        return self.link.sockets if fits else None

    def _begin(self, pool: SocketPool, socket: Socket, session: Session | None) -> Transfer:
        reply_bytes = self._reply_bytes if self._segment is None else 0
        self._transfer = Transfer(pool, socket, self.method, self._pack(session), reply_bytes)
        return self._transfer

    def send(self, deadline: Deadline, between: Callable[[], None]) -> None:
        """Not for the main thread."""
        with self._sending:
            if self.reply is None:
                until(
                    deadline,
                    self.link.where,
                    partial(self._attempt, deadline.clock),
                    between,
                    self.least_seconds,
                )

    def _attempt(self, clock: Clock, timeout: float) -> None:
        if self.released:
            raise Error("the call was given up")
        end, session = clock.monotonic() + timeout, self._session
        if self.changes and session is None:
            session = self.link.current_session(self.request.call.cluster, timeout)

        def left() -> float:
            return max(end - clock.monotonic(), 0.001)

        try:
            if (raw := self._settle_transfer()) is None:
                pool = self._sockets()
                if pool is not None and (socket := pool.take(left())) is not None:
                    run_transfers([self._begin(pool, socket, session)], left())
                    raw = self._settle_transfer()
            if raw is None:
                chunked = self._message_bytes() > MAX_MESSAGE_BYTES
                raw = self.link.send(self.method, self._pack(session), chunked, left())
        except grpc.RpcError as failure:
            self._failed(failure)
            # A stream of chunks raises itself, and would keep these frames alive.
            raise failure.with_traceback(None) from None
        self._read(raw)

    def _settle_transfer(self) -> bytes | Bytes | None:
        """Its reply, or None if another attempt should follow at once."""
        transfer, self._transfer = self._transfer, None
        if transfer is None:
            return None
        if transfer.failure is not None:
            self._avoids_sockets = not is_refusal(transfer.failure)
            raise transfer.failure
        if transfer.reply is None:
            self.maybe_applied = True
            self._leave_segment()
        return transfer.reply

    def _pack(self, session: Session | None) -> list[Any]:
        request, segment = self.request, self._segment
        if self.changes and self._session is None and session is not None:
            session.issue(self, request.call.ticket)
            self._session = session
            # Its ticket may be newer than that of a call which was made in its place.
            if self.released:
                raise Error("the call was given up")
        if segment is None:
            return pack(request, self._data)
        segment.begin_turn(request.call.shared)
        return pack(request, [])

    def _read(self, raw: bytes | Bytes) -> None:
        self.maybe_applied = True
        reply, data = unpack(shard_pb2.Reply, raw)
        if self._segment is not None and not len(data):
            data = self._segment.reply_data()
        self.reply_columns = self._reply_layout.read(reply.columns, data, len(self.request.call.tables))
        self.reply = reply
        self._close_ticket()

    def _leave_segment(self) -> None:
        """The shard may yet act on the last attempt, so its segment is never used again."""
        self._segment = None
        self.request.call.ClearField("shared")

    def _failed(self, failure: Any) -> None:
        self._leave_segment()
        refused = is_refusal(failure)
        if self.link.segments is not None and failure.code() == grpc.StatusCode.UNAVAILABLE:
            self.link.segments.reset()
        # A released call is meant to be refused so. Its session must stay, to shut out others like it.
        if refused and failure.code() == OutcomeUnknown.status and not self.released:
            self.link.forget_session(self._session)
            if not self.maybe_applied:
                # The shard forgot us while we were idle. Nothing is in doubt, so start a new session.
                self._close_ticket()
                self._session = None
                raise Unavailable(f"{self.link.where()}: it keeps forgetting this client") from None
        self.maybe_applied |= not refused

    def is_in_doubt(self) -> bool:
        """After a `send` on a superseded link: whether the shard may have applied it, and not said so."""
        return self.maybe_applied and self._session is not None and self.reply is None

    def settled(self, outcome: tuple[shard_pb2.Reply, Columns] | None) -> None:
        """None if it was not applied."""
        if outcome is None:
            self.maybe_applied = False
        else:
            self.reply_columns, self.reply = outcome[1], outcome[0]

    def _close_ticket(self) -> None:
        if (session := self._session) is not None:
            session.close(self)

    def release(self) -> None:
        """No attempt follows, and the shard refuses one that arrives after the session's next call."""
        self.released = True
        if self.reply is not None and self._segment is not None and self.link.segments is not None:
            segment, self._segment = self._segment, None
            self.link.segments.give_back(segment)


def try_sockets(calls: Sequence[ShardCall], deadline: Deadline) -> None:
    """The usual way, all from this thread, if each has an idle socket. `send` goes on where no reply came."""
    ready: list[tuple[SocketPool, Socket, Session | None]] = []
    for call in calls:
        pool, session = call._sockets(), call.link.session
        if pool is None or (call.changes and session is None) or (socket := pool.idle()) is None:
            for pool, socket, _ in ready:
                pool.give_back(socket)
            return
        ready.append((pool, socket, session))
    transfers = [call._begin(*each) for call, each in zip(calls, ready, strict=True)]
    left, least = deadline.left(), max([call.least_seconds for call in calls], default=0)
    run_transfers(transfers, min(left, first_allowance(left, least)))
    for call, transfer in zip(calls, transfers, strict=True):
        if transfer.reply is not None:
            call._read(transfer.reply)
            call._transfer = None
