"""Requests and their replies on sockets, any number at once in one thread."""

import select
import time
from collections.abc import Sequence
from typing import Any

from grpc import StatusCode

from embedps._core.jit import Bytes
from embedps._core.limits import MAX_SOCKET_MESSAGE_BYTES
from embedps._transport.sockets import Socket, SocketPool
from embedps._wire.sockets import CODES, HEADER, SocketFailure, framed, message_buffer, send_some

# Beside a reply's data, for what usually describes it.
_FIELDS_BYTES = 2048
_LONGEST_POLL_SECONDS = 3600.0


class Transfer:
    """One attempt. It ends with a `reply` or a `failure`, unless Ctrl-C cuts it short."""

    __slots__ = ("_buffer", "_filled", "_pool", "_socket", "_unsent", "failure", "reply")

    def __init__(
        self, pool: SocketPool, socket: Socket, method: str, pieces: list[Any], reply_bytes: int
    ) -> None:
        self._pool, self._socket, self._unsent = pool, socket, framed(CODES[method], pieces)
        self._buffer, self._filled = message_buffer(reply_bytes + _FIELDS_BYTES, HEADER.size), 0
        self.reply: Bytes | None = None
        self.failure: SocketFailure | None = None

    def fileno(self) -> int:
        return self._socket.fileno()

    def advance(self) -> int:
        """Do what needs no waiting. Returns the event to wait for, or 0 at the end."""
        try:
            if not self._unsent:
                return self._receive()
            self._unsent = send_some(self._socket, self._unsent)
            return select.POLLOUT if self._unsent else select.POLLIN
        except BlockingIOError:
            return select.POLLIN
        except OSError as error:
            self.fail(StatusCode.UNAVAILABLE, f"the socket failed: {error.strerror or error}")
            return 0

    def _receive(self) -> int:
        buffer = self._buffer
        if not (count := self._socket.recv_into(buffer.data[self._filled :])):
            raise ConnectionError("the shard closed it")
        filled = self._filled = self._filled + count
        if filled < HEADER.size:
            return select.POLLIN
        size, code = HEADER.unpack_from(buffer.data)
        end = HEADER.size + size
        if filled > end or size > 2 * MAX_SOCKET_MESSAGE_BYTES:
            raise ConnectionError("what came is no reply")
        if end > len(buffer):
            self._buffer = message_buffer(end, HEADER.size)
            self._buffer[:filled] = buffer[:filled]
        if filled < end:
            return select.POLLIN
        if code:
            self.failure = SocketFailure.from_reply(code, buffer[HEADER.size : end])
        else:
            self.reply = buffer[HEADER.size : end]
        self._pool.give_back(self._socket)
        del self._socket
        return 0

    def fail(self, status: StatusCode, details: str) -> None:
        self.failure = SocketFailure(status, details)
        self._socket.close()
        self._pool.note_failure()


def run_transfers(transfers: Sequence[Transfer], seconds: float) -> None:
    end, poll, waiting = time.monotonic() + seconds, select.poll(), {}
    for transfer in transfers:
        fd = transfer.fileno()
        if event := transfer.advance():
            poll.register(fd, event)
            waiting[fd] = transfer
    while waiting:
        left = end - time.monotonic()
        # Once more after the end: this process may have been the one that stood still.
        for fd, _ in poll.poll(1000 * min(max(left, 0), _LONGEST_POLL_SECONDS)):
            if event := waiting[fd].advance():
                poll.modify(fd, event)
            else:
                poll.unregister(fd)
                del waiting[fd]
        if left <= 0:
            break
    for transfer in waiting.values():
        transfer.fail(StatusCode.DEADLINE_EXCEEDED, "no answer in time")
