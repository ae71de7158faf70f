"""Calls for rows on a plain TCP connection, as both ends see them. `OpenSocketReply` is the contract."""

import contextlib
import socket
import struct
from typing import Any

import grpc
import numpy as np

from embedps._core.jit import Bytes
from embedps._wire.framing import DATA_OFFSET
from embedps._wire.grpc_errors import ERROR_TRAILER

# A size and a code.
HEADER = struct.Struct("<II")
CODES = {"Lookup": 1, "Push": 2, "Put": 3, "Erase": 4, "Contains": 5, "Clear": 6, "Export": 7}
# Added to a status code.
REFUSAL = 256
GREETING_BYTES, KEY_BYTES = 16, 32

_STATUSES = {status.value[0]: status for status in grpc.StatusCode}
# IOV_MAX
_MOST_PIECES = 1024
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_LEAST_ALIGNED_BYTES = 64 << 10
# As in gRPC's channels: a host that vanished sends no reset, nor does a NAT that dropped an idle connection.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 2}


class SocketFailure(grpc.RpcError):
    """A failed attempt, which reads as gRPC's do."""

    def __init__(self, status: grpc.StatusCode, details: str, refusal: bool = False) -> None:
        super().__init__(details)
        self._status, self._refusal = status, refusal

    @classmethod
    def from_reply(cls, code: int, text: Bytes) -> "SocketFailure":
        status = _STATUSES.get(code % REFUSAL, grpc.StatusCode.UNKNOWN)
        return cls(status, text.tobytes().decode(errors="replace"), bool(code & REFUSAL))

    def code(self) -> grpc.StatusCode:
        return self._status

    def details(self) -> str:
        return str(self)

    def trailing_metadata(self) -> Any:
        return ((ERROR_TRAILER, ""),) if self._refusal else ()


def configure(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if hasattr(socket, "TCP_CONGESTION") and connection.getsockname()[0] == connection.getpeername()[0]:
        # Within a host nothing is congested, and BBR's pacing would only idle both ends.
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def framed(code: int, pieces: list[Any]) -> list[Any]:
    """`pieces` are flat byte buffers."""
    return [HEADER.pack(sum(map(len, pieces)), code), *pieces]


def send_some(connection: socket.socket, pieces: list[Any]) -> list[Any]:
    """Send what the kernel takes now, and return the rest."""
    try:
        sent = connection.sendmsg(pieces[:_MOST_PIECES], (), _SEND_FLAGS)
    except BlockingIOError:
        return pieces
    for position, piece in enumerate(pieces):
        if sent < len(piece):
            return [memoryview(piece)[sent:], *pieces[position + 1 :]]
        sent -= len(piece)
    return []


def message_buffer(size: int, start: int = 0) -> Bytes:
    """Room in which a message that begins at `start` has its data at the start of a cache line."""
    if size < _LEAST_ALIGNED_BYTES:
        return np.empty(size, np.uint8)
    buffer = np.empty(size + 64, np.uint8)
    skipped = -(buffer.ctypes.data + start + DATA_OFFSET) % 64
    return buffer[skipped : skipped + size]
