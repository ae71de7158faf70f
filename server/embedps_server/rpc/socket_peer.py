"""One client's socket: its key, then requests and replies in turn. It never waits for the network."""

import hmac
import math
import select
import socket
import time
from collections.abc import Iterator
from typing import Any, Protocol

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Bytes
from embedps._core.limits import MAX_SOCKET_MESSAGE_BYTES
from embedps._wire.sockets import CODES, HEADER, REFUSAL, framed, message_buffer, send_some
from embedps_server.rpc.hosting import Unanswered, error_for, message_of
from embedps_server.rpc.message_room import MessageRoom

# What a peer waits for, besides the events of epoll.
ROOM = 0
# The limit leaves room for what describes the data.
_MOST_BYTES = MAX_SOCKET_MESSAGE_BYTES + (1 << 20)
# Between replicas; see replication.proto.
SHIP, SHIP_CODE = "Ship", 64
_METHODS = {code: method for method, code in CODES.items()} | {SHIP_CODE: SHIP}
_KEY_SECONDS = 10.0
# A message that others are waiting behind must move at this rate, after this long.
_GRACE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 1.0, 20e6


class Answerer(Protocol):
    def answer(self, method: str, raw: Bytes, may_change: bool) -> list[Any]:
        """The pieces of the reply."""

    def after_answer(self) -> None:
        """The reply is on its way."""


class Peer:
    """`steps` yields what it waits for. It ends, or raises OSError, when the connection should."""

    def __init__(
        self,
        connection: socket.socket,
        key: bytes,
        read_key: bytes,
        answerer: Answerer,
        room: MessageRoom["Peer"],
    ) -> None:
        self.connection, self.fd = connection, connection.fileno()
        self._answerer, self._room = answerer, room
        self.has_key = self._may_change = False
        self.awaits = select.EPOLLIN
        # The size of the request that is being read.
        self.size = 0
        # When the key, or more of the message under way, should have passed.
        self._due = time.monotonic() + _KEY_SECONDS
        self.steps = self._converse(key, read_key)

    def start_clock(self) -> None:
        """Its request has room."""
        self._due = time.monotonic() + _GRACE_SECONDS

    def is_overdue(self) -> bool:
        """Not if it is the shard that has yet to act."""
        if time.monotonic() < self._due:
            return False
        poll = select.poll()
        poll.register(self.fd, self.awaits)
        return not poll.poll(0)

    def _converse(self, key: bytes, read_key: bytes) -> Iterator[int]:
        given, header = bytearray(len(key)), memoryview(bytearray(HEADER.size))
        yield from self._fill(memoryview(given))
        self._may_change = hmac.compare_digest(given, key)
        if not (self._may_change or hmac.compare_digest(given, read_key)):
            return
        self.has_key, self._due = True, math.inf
        while True:
            # Also lets others in between the requests of one that sends many at once.
            yield select.EPOLLIN
            yield from self._fill(header)
            self.size, code = HEADER.unpack(header)
            if self.size > _MOST_BYTES or code not in _METHODS:
                expected = f"a code from 1 to {len(CODES)} and at most {_MOST_BYTES:,} bytes"
                send_some(
                    self.connection,
                    _failure(InvalidArgument(f"expected {expected}, got {code} and {self.size:,}")),
                )
                return
            if not self._room.take(self, self.size):
                yield ROOM
            yield from self._call(_METHODS[code])
            self._room.set_held(self, 0)

    def _call(self, method: str) -> Iterator[int]:
        raw = message_buffer(self.size)
        self.start_clock()
        yield from self._fill(raw.data)
        self._due = math.inf
        try:
            pieces = framed(0, self._answerer.answer(method, raw, self._may_change))
        except Exception as failure:
            pieces = _failure(failure)
        del raw
        try:
            pieces = send_some(self.connection, pieces)
        finally:
            self._answerer.after_answer()
        if pieces:
            self._room.set_held(self, size := sum(map(len, pieces)))
            began = time.monotonic()
            while pieces:
                self._due = (
                    began + _GRACE_SECONDS + (size - sum(map(len, pieces))) / _SLOWEST_BYTES_PER_SECOND
                )
                yield select.EPOLLOUT
                pieces = send_some(self.connection, pieces)
            self._due = math.inf

    def _fill(self, unfilled: memoryview) -> Iterator[int]:
        while unfilled:
            try:
                count = self.connection.recv_into(unfilled)
            except BlockingIOError:
                yield select.EPOLLIN
                continue
            if not count:
                raise ConnectionResetError
            unfilled = unfilled[count:]
            self._due += count / _SLOWEST_BYTES_PER_SECOND


def _failure(failure: Exception) -> list[Any]:
    error = error_for(failure)
    code = error.status.value[0] + (0 if isinstance(error, Unanswered) else REFUSAL)
    return framed(code, [message_of(error).encode(errors="replace")])
