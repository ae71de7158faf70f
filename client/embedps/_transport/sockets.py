"""The plain TCP connections of a client to one shard."""

import contextlib
import math
import resource
import select
import socket
import time
import weakref
from collections.abc import Callable

import grpc

from embedps._wire.sockets import GREETING_BYTES, configure
from embedps.v1.shard_pb2 import OpenSocketReply

# A firewall may drop what is sent to the port, so ever fewer calls wait this long to find out.
_CONNECT_SECONDS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0
# Of all pools.
_all_open: set[weakref.ref["Socket"]] = set()


class Socket(socket.socket):
    # Ctrl-C may drop one at any moment. A finalizer written in Python could swallow the next.
    __del__ = socket.SocketType.close


class SocketPool:
    """A socket serves one call at a time, and comes back only if that call was answered."""

    def __init__(self, host: str, ask: Callable[[float], OpenSocketReply]) -> None:
        self._host, self._ask = host, ask
        self._idle: list[Socket] = []
        self._open: set[weakref.ref[Socket]] = set()
        self._pause, self._not_before = 0.0, -math.inf
        self._closed = False

    def idle(self) -> Socket | None:
        """One that the shard has not closed meanwhile: a call on that would be in doubt for nothing."""
        while True:
            try:
                found = self._idle.pop()
            except IndexError:
                return None
            poll = select.poll()
            poll.register(found, select.POLLIN)
            if not poll.poll(0):
                return found

    def take(self, timeout: float) -> Socket | None:
        """None if the call should use gRPC. Raises if that is silent too. Not for the main thread."""
        if (found := self.idle()) is not None or time.monotonic() < self._not_before:
            return found
        # The other half of the process's descriptors is for its own files.
        if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= 2 * len(_all_open):
            return None
        try:
            offer = self._ask(timeout)
        except grpc.RpcError as failure:
            # An older shard does not know the question.
            if failure.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            offer = OpenSocketReply()
        with contextlib.suppress(OSError):
            if offer.port and (found := self._connect(offer, min(timeout / 4, _CONNECT_SECONDS))):
                return found
        self.note_failure()
        return None

    def _connect(self, offer: OpenSocketReply, seconds: float) -> Socket | None:
        with socket.create_connection((self._host, offer.port), seconds) as connection:
            # Behind a port mapping, another program may have this port. It is sent nothing.
            if connection.recv(GREETING_BYTES) != offer.greeting:
                return None
            connection.sendall(offer.key)
            opened = Socket(fileno=connection.detach())
        configure(opened)
        self._open.add(weakref.ref(opened, self._open.discard))
        _all_open.add(weakref.ref(opened, _all_open.discard))
        return None if self._closed else opened

    def note_failure(self) -> None:
        """After a second one in a row, calls use gRPC for a while."""
        now = time.monotonic()
        if now >= self._not_before:
            self._not_before = now + self._pause
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)

    def give_back(self, used: Socket) -> None:
        self._pause = 0.0
        self._idle.append(used)
        if self._closed:
            self._idle.clear()

    def works(self, timeout: float) -> bool:
        """Not for the main thread."""
        with contextlib.suppress(grpc.RpcError):
            if (found := self.take(timeout)) is not None:
                self._idle.append(found)
                return True
        return False

    def close(self) -> None:
        """This ends calls in other threads too, and connections of which a forked child has a copy."""
        self._closed, self._idle, idle = True, [], self._idle
        for reference in self._open.copy():
            if (each := reference()) is not None:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        idle.clear()
