"""The client's side of one shard: its channel, its session, its sockets and its shared memory."""

import threading
from collections.abc import Callable
from typing import Any

import grpc

from embedps._core.errors import Error
from embedps._core.jit import Bytes
from embedps._core.locking import under_lock
from embedps._transport.forks import traffic
from embedps._transport.runtime import Runtime
from embedps._transport.segments import SegmentPool
from embedps._transport.session import Session
from embedps._transport.settings import Settings
from embedps._transport.sockets import SocketPool
from embedps._wire.channel import Renewal, call_metadata
from embedps._wire.chunks import assemble, cut
from embedps._wire.framing import unpack
from embedps._wire.sockets import SocketFailure
from embedps.v1 import shard_pb2, shard_pb2_grpc

_SERVICE = shard_pb2.DESCRIPTOR.services_by_name["Shard"]
SCALED = "the cluster was scaled meanwhile"


class Link:
    def __init__(self, index: int, epoch: int, address: str, settings: Settings, runtime: Runtime) -> None:
        self.index, self._threads, self._open_channel = index, runtime.threads, runtime.open_channel
        self._renewal = Renewal(runtime.clock)
        self._epoch, self._closed, self._superseded = epoch, False, False
        self._ca_file, self._metadata = settings.ca_file, call_metadata(settings.token)
        self.session: Session | None = None
        self._session_lock = threading.RLock()
        self.segments = SegmentPool(self._open_segment) if settings.transport == "auto" else None
        self._may_use_sockets = settings.transport != "grpc" and settings.ca_file is None
        # Orders `move_to` and the renewal of a channel, which must not undo it.
        self._connecting = threading.RLock()
        self._connect(address)

    def move_to(self, address: str) -> None:
        """Attempts that wait on the old one fail. Not for the main thread."""
        with self._connecting:
            if self._closed:
                return
            channel, sockets = self._channel, self.sockets
            self._connect(address)
        self._hang_up(channel, sockets)

    def _connect(self, address: str) -> None:
        host = address.rpartition(":")[0].strip("[]")
        self.sockets = SocketPool(host, self._open_socket) if self._may_use_sockets else None
        self._open_channel_to(address)

    def _open_channel_to(self, address: str) -> None:
        channel = self._open_channel(address, self._ca_file)
        # Without serializers: messages with rows are packed by `framing`.
        self._unary: dict[str, Any] = {
            each.name: channel.unary_unary(f"/{_SERVICE.full_name}/{each.name}") for each in _SERVICE.methods
        }
        self._chunked: Any = channel.stream_stream(f"/{_SERVICE.full_name}/Chunked")
        self._stub = shard_pb2_grpc.ShardStub(channel)
        self._channel, self.address = channel, address

    def where(self) -> str:
        return f"shard {self.index} at {self.address}"

    def send(self, method: str, pieces: list[Any], chunked: bool, timeout: float) -> bytes | Bytes:
        """One attempt over gRPC at a call for rows. Not for the main thread."""
        if chunked:
            return traffic.run(self._attempt, self._send_chunks, method, pieces, timeout)
        return traffic.run(self._attempt, self._unary[method], b"".join(pieces), timeout, self._metadata)

    def _send_chunks(self, method: str, pieces: list[Any], timeout: float) -> Bytes:
        replies = self._chunked(cut(pieces, method), timeout, self._metadata)
        first, data = unpack(shard_pb2.Chunk, next(replies))
        return assemble(first.size, data, replies)

    def ask(self, method: str, request: Any, timeout: float) -> Any:
        """One attempt at a call without rows."""
        call = getattr(self._stub, method)
        return self._threads.uninterrupted(self._attempt, call, request, timeout, self._metadata)

    def _attempt(self, call: Callable[..., Any], *arguments: Any) -> Any:
        if self._superseded:
            raise SocketFailure(grpc.StatusCode.UNAVAILABLE, SCALED, refusal=True)
        try:
            return call(*arguments)
        except grpc.RpcError as failure:
            if not self._closed and self._renewal.is_due(failure):
                with self._connecting:
                    if not self._closed:
                        self._open_channel_to(self.address)
            raise
        except ValueError as error:
            if (self._closed and not self._superseded) or isinstance(error, Error):
                raise
            # What gRPC raises on a channel that `move_to` or `supersede` has just closed.
            raise SocketFailure(grpc.StatusCode.UNAVAILABLE, str(error)) from None

    def current_session(self, cluster: int, timeout: float) -> Session:
        while (session := self.session) is None:
            reply = self.ask(
                "Register", shard_pb2.RegisterRequest(cluster=cluster, epoch=self._epoch), timeout
            )
            # Of threads that get here together the first wins: only calls of one session are ordered.
            under_lock(self._session_lock, self._replace_session, None, Session(reply.session))
        return session

    def forget_session(self, session: Session | None) -> None:
        under_lock(self._session_lock, self._replace_session, session, None)

    def _replace_session(self, old: Session | None, new: Session | None) -> None:
        if self.session is old:
            self.session = new

    def status(self, timeout: float, tables: list[int] | None = None) -> shard_pb2.ShardStatus:
        return self.ask("GetStatus", shard_pb2.GetStatusRequest(tables=tables, epoch=self._epoch), timeout)

    def _open_segment(self, size: int, timeout: float) -> shard_pb2.OpenSegmentReply:
        return traffic.run(self.ask, "OpenSegment", shard_pb2.OpenSegmentRequest(size=size), timeout)

    def _open_socket(self, timeout: float) -> shard_pb2.OpenSocketReply:
        return traffic.run(self.ask, "OpenSocket", shard_pb2.OpenSocketRequest(), timeout)

    def supersede(self) -> None:
        """Other shards have its rows. Attempts that wait fail, and later ones are refused here."""
        self._superseded = True
        self.close()

    def close(self) -> None:
        under_lock(self._connecting, setattr, self, "_closed", True)
        if self.segments is not None:
            self.segments.is_closed = True
        self._hang_up(self._channel, self.sockets)

    def _hang_up(self, channel: grpc.Channel, sockets: SocketPool | None) -> None:
        if sockets is not None:
            sockets.close()
        channel.close()
        if self.segments is not None:
            self.segments.reset()
