"""The Shard service: bytes in, a call on the shard, bytes out."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from embedps._errors import InvalidArgument, Unavailable
from embedps._jit import Bytes
from embedps._limits import MAX_CALL_BYTES, MAX_MESSAGE_BYTES
from embedps._wire.chunks import assemble, cut
from embedps._wire.framing import Payload, pack, unpack
from embedps._wire.layout import Arrays, Layout
from embedps.v1 import shard_pb2
from embedps_server.durability.shard import Shard
from embedps_server.service.config import ShardConfig
from embedps_server.service.hosting import THREADS, takes_bytes
from embedps_server.service.metrics import CallMetrics
from embedps_server.service.segments import Segments
from embedps_server.service.streams import Streams
from embedps_server.store import calls
from embedps_server.store.image import counters_of
from embedps_server.store.row_call import RowCall

_BY_METHOD = {call.method: call for call in calls.CALLS}
# Chunked calls wait on their clients, so they get only some of the threads.
MAX_CHUNKED_CALLS = THREADS // 4


class _ReplyBuffer:
    """Room for a reply's data: in the client's segment if it fits, or else for the message."""

    def __init__(self, reply: shard_pb2.Reply, shared: Bytes | None) -> None:
        self._reply, self._shared = reply, shared
        self._inline: Payload | None = None

    def allocate(self, layout: Layout, sizes: Sequence[int]) -> Arrays:
        plan, buffer = layout.plan(sizes), self._shared
        if buffer is None or plan.size > len(buffer):
            self._inline = Payload(plan.size)
            buffer = self._inline.data
        return plan.place(buffer, self._reply)

    def pack(self) -> list[Any]:
        return pack(self._reply, None) if self._inline is None else self._inline.pack(self._reply)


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
    def method(self: "RowsService", raw: bytes, _context: Any) -> bytes:
        reply = self._serve(kind, raw, MAX_MESSAGE_BYTES)
        self._shard.finish()
        return b"".join(reply)

    return method


def _streamed(kind: type[RowCall]) -> Callable[..., Iterator[bytes]]:
    def method(self: "RowsService", raws: Iterator[bytes], context: Any) -> Iterator[bytes]:
        with self.streams.keep(context) as kept:
            for raw in raws if kept else itertools.islice(raws, 1):
                yield b"".join(self._serve(kind, raw, MAX_MESSAGE_BYTES, not kept))
                self._shard.finish()

    return method


class RowsService:
    def __init__(self, config: ShardConfig, shard: Shard, segments: Segments, metrics: CallMetrics) -> None:
        self._config, self._shard, self._segments, self._metrics = config, shard, segments, metrics
        self.streams = Streams()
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

    def _serve(
        self, kind: type[RowCall], raw: bytes | Bytes, reply_limit: int, last: bool = False
    ) -> list[Any]:
        began = time.perf_counter()
        request, data = unpack(kind.request_type, raw)
        reply = shard_pb2.Reply(last=last)
        if request.call.HasField("shared"):
            with self._segments.use(request.call.shared) as (data, room):
                request.call.ClearField("shared")
                buffer = _ReplyBuffer(reply, room)
                ids = self._shard.serve(
                    kind, request, data, reply, buffer.allocate, max(len(room), reply_limit)
                )
        else:
            buffer = _ReplyBuffer(reply, None)
            ids = self._shard.serve(kind, request, data, reply, buffer.allocate, reply_limit)
        self._metrics.observe(kind.method, time.perf_counter() - began, ids)
        return buffer.pack()

    def Chunked(self, raws: Iterator[bytes], _context: Any) -> Iterator[bytes]:
        # The thread is counted before the first chunk, which may never come.
        with self._chunked_threads.share(1):
            first, data = unpack(shard_pb2.Chunk, next(raws, b""))
            if first.method not in _BY_METHOD:
                raise InvalidArgument(
                    f"method: expected one of {list(_BY_METHOD)}, got {first.method[:40]!r}"
                )
            with self._chunked_bytes.share(min(first.size, MAX_CALL_BYTES)):
                kind = _BY_METHOD[first.method]
                reply = self._serve(kind, assemble(first.size, data, raws), MAX_CALL_BYTES)
                self._shard.finish()
                yield from cut(reply)

    def Register(self, request: shard_pb2.RegisterRequest, _context: Any) -> shard_pb2.RegisterReply:
        return self._shard.register(request.cluster)

    def OpenSegment(self, request: shard_pb2.OpenSegmentRequest, _context: Any) -> shard_pb2.OpenSegmentReply:
        return self._segments.open(request.size)

    def GetStatus(self, request: shard_pb2.GetStatusRequest, _context: Any = None) -> shard_pb2.ShardStatus:
        shard, state = self._shard, self._shard.state
        status = shard_pb2.ShardStatus(
            index=self._config.index,
            pid=os.getpid(),
            node=self._config.node,
            memory_budget=shard.budget.limit,
            snapshots=shard.journal.snapshots,
            longest_stall=shard.journal.longest_stall,
            write_error=shard.journal.write_error,
            checkpoint_bytes=shard.parts.bytes_moved,
            methods=self._metrics.totals(),
        )
        if state is None:
            status.lost = shard.lost
            return status
        status.cluster, status.revision = state.cluster, state.revision
        wanted = set(request.tables)
        for key, table in state.tables.items():
            if key in wanted or not wanted:
                status.tables.add(
                    info=table.info, rows=len(table), bytes=table.bytes, counters=counters_of(table)
                )
        status.tables.extend(lost for key, lost in state.lost.items() if key in wanted or not wanted)
        return status
