"""The client's side of one shard: its channel, its session and its shared memory."""

import threading
from functools import partial
from typing import Any

from embedps._jit import Bytes
from embedps._transport.channel import Metadata, open_channel
from embedps._transport.forks import traffic
from embedps._transport.segments import SegmentPool
from embedps._transport.streams import StreamPool
from embedps._wire.chunks import assemble, cut
from embedps._wire.framing import unpack
from embedps.v1 import shard_pb2, shard_pb2_grpc

_SERVICE = shard_pb2.DESCRIPTOR.services_by_name["Shard"]


class Session:
    """Numbers a client's changing calls on one shard."""

    def __init__(self, id_: int) -> None:
        self.id = id_
        self._lock = threading.Lock()
        self._last = 0
        # Calls that may still be sent. Finalizers remove from it, so that must not need the lock.
        self.pending: set[int] = set()

    def issue(self, ticket: shard_pb2.Ticket) -> int:
        with self._lock:
            self._last = sequence = self._last + 1
            self.pending.add(sequence)
            ticket.session, ticket.sequence, ticket.lowest_pending = (
                self.id,
                sequence,
                min(self.pending.copy()),
            )
        return sequence


class Link:
    def __init__(
        self, index: int, address: str, ca_file: str | None, metadata: Metadata, share: bool
    ) -> None:
        self.index, self._ca_file, self._metadata = index, ca_file, metadata
        self.session: Session | None = None
        self.segments = SegmentPool(self._open_segment) if share else None
        self.connect(address)

    def connect(self, address: str) -> None:
        channel = open_channel(address, self._ca_file)
        # Without serializers: messages with rows are packed by `framing`.
        self._unary: dict[str, Any] = {
            each.name: channel.unary_unary(f"/{_SERVICE.full_name}/{each.name}") for each in _SERVICE.methods
        }
        self.streams = {
            method: StreamPool(
                partial(
                    channel.stream_stream(f"/{_SERVICE.full_name}/{method}Stream"), metadata=self._metadata
                )
            )
            for method in ("Lookup", "Push")
        }
        self._chunked: Any = channel.stream_stream(f"/{_SERVICE.full_name}/Chunked")
        self._stub = shard_pb2_grpc.ShardStub(channel)
        self._channel, self.address = channel, address

    def where(self) -> str:
        return f"shard {self.index} at {self.address}"

    def send(self, method: str, pieces: list[Any], chunked: bool, timeout: float) -> bytes | Bytes:
        with traffic:
            if not chunked:
                return self._unary[method](b"".join(pieces), timeout, self._metadata)
            replies = self._chunked(cut(pieces, method), timeout, self._metadata)
            first, data = unpack(shard_pb2.Chunk, next(replies))
            return assemble(first.size, data, replies)

    def current_session(self, cluster: int, timeout: float) -> Session:
        session = self.session
        if session is None:
            # Threads that get here together open one each, which is harmless.
            reply = self._stub.Register(shard_pb2.RegisterRequest(cluster=cluster), timeout, self._metadata)
            session = self.session = Session(reply.session)
        return session

    def status(self, timeout: float, tables: list[int] | None = None) -> shard_pb2.ShardStatus:
        return self._stub.GetStatus(shard_pb2.GetStatusRequest(tables=tables), timeout, self._metadata)

    def _open_segment(self, size: int, timeout: float) -> shard_pb2.OpenSegmentReply:
        with traffic:
            return self._stub.OpenSegment(shard_pb2.OpenSegmentRequest(size=size), timeout, self._metadata)

    def close(self) -> None:
        for pool in self.streams.values():
            pool.close()
        self._channel.close()
        if self.segments is not None:
            self.segments.reset()
