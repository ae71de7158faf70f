"""The Shard service: bytes in, a call on the shard, bytes out."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from embedps._core.errors import InvalidArgument, Unavailable
from embedps._core.jit import Bytes
from embedps._core.limits import MAX_CALL_BYTES, MAX_MESSAGE_BYTES, MAX_SOCKET_MESSAGE_BYTES
from embedps._wire.chunks import assemble, cut
from embedps._wire.framing import DATA_OFFSET, pack, unpack
from embedps._wire.layout import Columns, Layout, Sizes
from embedps._wire.sockets import message_buffer
from embedps.v1 import shard_pb2
from embedps_server.config import Security
from embedps_server.rpc.access import Access, access_of, denied
from embedps_server.rpc.hosting import THREADS, Unanswered, takes_bytes, unanswered_on_failure
from embedps_server.rpc.metrics import CallMetrics
from embedps_server.rpc.socket_peer import SHIP
from embedps_server.shard.segments import Segments
from embedps_server.shard.shard import Shard
from embedps_server.shard.streams import Streams
from embedps_server.store import calls
from embedps_server.store.row_call import RowCall

T = TypeVar("T")

# Chunked calls wait on their clients, so they get only some of the threads.
MAX_CHUNKED_CALLS = THREADS // 4
# For the backups, which say whether these counts are still the primary's.
_STATUS_PATIENCE_SECONDS = 0.5
_NO_REPLY = "the call was served, but its reply failed"


class _ReplyBuffer:
    """Room for a reply's data: in the client's segment if it fits, or else for the message."""

    def __init__(self, reply: shard_pb2.Reply, shared: Bytes | None) -> None:
        self._reply, self._shared = reply, shared
        self._inline: list[Bytes] = []

    def allocate(self, layout: Layout, sizes: Sizes) -> Columns:
        plan, buffer = layout.plan(sizes), self._shared
        if buffer is None or plan.size > len(buffer):
            self._inline = [buffer := message_buffer(plan.size, -DATA_OFFSET)]
        self._description = plan.description
        return plan.place(buffer)

    def pack(self) -> list[Any]:
        return [*pack(self._reply, self._inline), self._description]


class _Quota:
    """Back-pressure on chunked calls: one that does not fit is refused, and its client tries again."""

    def __init__(self, total: int) -> None:
        self._left, self._lock = total, threading.Lock()

    @contextmanager
    def share(self, amount: int) -> Iterator[None]:
        with self._lock:
            if amount > self._left:
                raise Unavailable("the shard is busy with other large calls")
            self._left -= amount
        try:
            yield
        finally:
            with self._lock:
                self._left += amount


def _unary(kind: type[RowCall]) -> Callable[..., bytes]:
    @takes_bytes
    def method(self: "RowsService", raw: bytes, context: Any) -> bytes:
        reply = self._serve(kind, raw, self._may_change(context), MAX_MESSAGE_BYTES, b"".join)
        with unanswered_on_failure(_NO_REPLY):
            self._shard.finish()
        return reply

    return method


def _streamed(kind: type[RowCall]) -> Callable[..., Iterator[bytes]]:
    def method(self: "RowsService", raws: Iterator[bytes], context: Any) -> Iterator[bytes]:
        with self.streams.keep(context) as kept:
            for raw in raws if kept else itertools.islice(raws, 1):
                yield self._serve(kind, raw, self._may_change(context), MAX_MESSAGE_BYTES, b"".join, not kept)
                self._shard.finish()

    return method


class RowsService:
    def __init__(
        self,
        shard: Shard,
        segments: Segments,
        metrics: CallMetrics,
        security: Security,
        receive_shipment: Callable[[Bytes], bytes],
    ) -> None:
        self._security = security
        self._shard, self._segments, self._metrics = shard, segments, metrics
        self.streams = Streams()
        self.socket_offer, self.read_key = shard_pb2.OpenSocketReply(), b""
        self._receive_shipment = receive_shipment
        # The requests being assembled take about as much as the largest allowed.
        self._chunked_threads, self._chunked_bytes = _Quota(MAX_CHUNKED_CALLS), _Quota(MAX_CALL_BYTES)

    Lookup = _unary(calls.Lookup)
    Push = _unary(calls.Push)
    LookupStream = _streamed(calls.Lookup)
    PushStream = _streamed(calls.Push)
    Put = _unary(calls.Put)
    Erase = _unary(calls.Erase)
    Contains = _unary(calls.Contains)
    Clear = _unary(calls.Clear)
    Export = _unary(calls.Export)

    def _may_change(self, context: Any) -> bool:
        """The gate has let this call in, with one token or the other."""
        security = self._security
        return (
            not security.read_token_digest or access_of(context.invocation_metadata(), security) == Access.ALL
        )

    def answer(self, method: str, raw: Bytes, may_change: bool) -> list[Any]:
        """A call that came on a socket."""
        if method != SHIP:
            return self._serve(calls.CALLS[method], raw, may_change, MAX_SOCKET_MESSAGE_BYTES, list)
        if not may_change:
            raise denied()
        return [self._receive_shipment(raw)]

    def after_answer(self) -> None:
        self._shard.finish()

    def _serve(
        self,
        kind: type[RowCall],
        raw: bytes | Bytes,
        may_change: bool,
        reply_limit: int,
        wrap: Callable[[list[Any]], T],
        last: bool = False,
    ) -> T:
        began = time.perf_counter()
        if not may_change and kind.changes and kind is not calls.Lookup:
            raise denied()
        request, data = unpack(kind.request_type, raw)
        reply = shard_pb2.Reply(last=last)
        if request.call.HasField("shared"):
            with self._segments.use(request.call.shared) as (data, room):
                request.call.ClearField("shared")
                buffer = _ReplyBuffer(reply, room)
                ids = self._shard.serve(
                    kind, request, data, reply, buffer.allocate, max(len(room), reply_limit), may_change
                )
        else:
            buffer = _ReplyBuffer(reply, None)
            ids = self._shard.serve(kind, request, data, reply, buffer.allocate, reply_limit, may_change)
        try:
            self._metrics.observe(kind.method, time.perf_counter() - began, ids)
            return wrap(buffer.pack())
        except Exception as failure:
            raise Unanswered(f"{_NO_REPLY}: {failure!r}") from failure

    def Chunked(self, raws: Iterator[bytes], context: Any) -> Iterator[bytes]:
        # The thread is counted before the first chunk, which may never come.
        with self._chunked_threads.share(1):
            first, data = unpack(shard_pb2.Chunk, next(raws, b""))
            if first.method not in calls.CALLS:
                raise InvalidArgument(
                    f"method: expected one of {list(calls.CALLS)}, got {first.method[:40]!r}"
                )
            with self._chunked_bytes.share(min(first.size, MAX_CALL_BYTES)):
                kind = calls.CALLS[first.method]
                raw = assemble(first.size, data, raws)
                reply = self._serve(kind, raw, self._may_change(context), MAX_CALL_BYTES, cut)
                del raw
                with unanswered_on_failure(_NO_REPLY):
                    self._shard.finish()
                    yield from reply

    def Register(self, request: shard_pb2.RegisterRequest, _context: Any) -> shard_pb2.RegisterReply:
        return self._shard.register(request.cluster, request.epoch)

    def Settle(self, request: shard_pb2.SettleRequest, _context: Any) -> shard_pb2.SettleReply:
        return self._shard.settle(request)

    def CheckRoom(self, request: shard_pb2.CheckRoomRequest, _context: Any) -> shard_pb2.CheckRoomReply:
        self._shard.check_room(request)
        return shard_pb2.CheckRoomReply()

    def Hottest(self, request: shard_pb2.HottestRequest, _context: Any) -> shard_pb2.HottestReply:
        return self._shard.hottest(request)

    def OpenSegment(self, request: shard_pb2.OpenSegmentRequest, _context: Any) -> shard_pb2.OpenSegmentReply:
        return self._segments.open(request.size)

    def OpenSocket(self, _request: Any, context: Any) -> shard_pb2.OpenSocketReply:
        offer = self.socket_offer
        key = offer.key if self._may_change(context) else self.read_key
        return shard_pb2.OpenSocketReply(port=offer.port, greeting=offer.greeting, key=key)

    def GetStatus(self, request: shard_pb2.GetStatusRequest, _context: Any = None) -> shard_pb2.ShardStatus:
        tables = set(request.tables)
        lead = None if tables == {0} else self._shard.guarded.require_lead()
        status = self.status(tables)
        if request.free_room:
            status.free_memory, status.free_disk = self._shard.free_room()
        if (state := self._shard.guarded.state) is not None:
            state.check_epoch(request.epoch)
            # After the counts are read: a retired shard's may be outdated.
            if lead is not None and (tables or request.epoch) and state.retirement.holds:
                state.check_serving()
        if lead is not None and tables:
            lead.confirm(has_appended=False, patience=_STATUS_PATIENCE_SECONDS)
        return status

    def status(self, tables: Collection[int] = ()) -> shard_pb2.ShardStatus:
        status = self._shard.status(tables)
        status.MergeFrom(shard_pb2.ShardStatus(pid=os.getpid(), methods=self._metrics.totals()))
        return status
