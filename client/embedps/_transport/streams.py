"""Streams that carry one call after another, which saves gRPC's work of starting and ending each."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from embedps._transport.forks import traffic

# A stream takes new calls for this long at most, so that an idle client soon holds no thread of a shard.
_MOST_SECONDS = 2.0
_PAUSE_AFTER_LAST = 5.0


class Stream:
    """Its gRPC deadline is what limits the wait for each of its calls."""

    def __init__(self, start: Callable[[Iterator[bytes], float], Any], timeout: float) -> None:
        now = time.monotonic()
        self._expires, self._retires = now + timeout, now + min(timeout / 4, _MOST_SECONDS)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call = start(self._relay(), timeout)
        traffic.watch(self._call)

    def _relay(self) -> Iterator[bytes]:
        """Runs in gRPC's thread for this stream. It reads the replies too, so all shards' arrive at once."""
        try:
            while request := self._requests.get(timeout=1.5 * _MOST_SECONDS):
                yield request
                self._replies.put(next(self._call))
        except (queue.Empty, StopIteration, ValueError, grpc.RpcError) as end:
            # The call raises itself, and would keep this frame alive.
            end.__traceback__ = None
        finally:
            self._replies.put(None)

    def suits(self, timeout: float) -> bool:
        now = time.monotonic()
        return self._expires - timeout <= now < self._retires and self._call.is_active()

    def send(self, request: bytes) -> None:
        self._requests.put(request)

    def receive(self) -> bytes | None:
        """None if the stream has ended."""
        try:
            return self._replies.get(timeout=max(self._expires - time.monotonic(), 0) + 1)
        except queue.Empty:  # Only if something keeps the relay from being closed when gRPC drops it.
            self._call.cancel()
            return None

    def failure(self) -> grpc.RpcError | None:
        """Why it ended. None means in good order, without the request having been read."""
        return None if self._call.code() == grpc.StatusCode.OK else self._call

    def close(self) -> None:
        self._requests.put(None)


class StreamPool:
    """A stream serves one call at a time, and comes back only if that call was answered."""

    def __init__(self, start: Callable[[Iterator[bytes], float], Any]) -> None:
        self._start = start
        self._idle: list[Stream] = []
        self._not_before = 0.0

    def take(self, timeout: float) -> Stream | None:
        """A stream that will end within `timeout`, or None if the call should be a plain one."""
        try:
            while not (stream := self._idle.pop()).suits(timeout):
                stream.close()
            return stream
        except IndexError:
            pass
        if time.monotonic() < self._not_before:
            return None
        try:
            # A channel hangs for good if gRPC cannot start its threads, as when Python is ending.
            threading.Thread().start()
            return Stream(self._start, timeout)
        except (RuntimeError, ValueError):  # The latter if the channel has been closed.
            return None

    def give_back(self, stream: Stream, last: bool) -> None:
        """`last` says that the shard has no thread to spare for it."""
        if last:
            self._not_before = time.monotonic() + _PAUSE_AFTER_LAST
            stream.close()
        else:
            self._idle.append(stream)

    def close(self) -> None:
        for stream in self._idle:
            stream.close()
