"""Streams that carry one call after another, which saves gRPC's work of starting and ending each."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

from embedps._transport.forks import traffic

# A stream takes new calls for this long at most, so that an idle client soon holds no thread of a shard.
_MOST_SECONDS = 2.0
_PAUSE_AFTER_LAST = 5.0


def _until_idle(requests: "queue.SimpleQueue[bytes | None]") -> Iterator[bytes]:
    with contextlib.suppress(queue.Empty):
        while request := requests.get(timeout=1.5 * _MOST_SECONDS):
            yield request


class Stream:
    """Its gRPC deadline is what limits the wait for each of its calls."""

    def __init__(self, start: Callable[[Iterator[bytes], float], Any], timeout: float) -> None:
        now = time.monotonic()
        self._expires, self._retires = now + timeout, now + min(timeout / 4, _MOST_SECONDS)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies = start(_until_idle(self._requests), timeout)
        traffic.watch(self._replies)

    def suits(self, timeout: float) -> bool:
        now = time.monotonic()
        return self._expires - timeout <= now < self._retires and self._replies.is_active()

    def send(self, request: bytes) -> None:
        self._requests.put(request)

    def receive(self) -> bytes | None:
        """None if the shard ended the stream without reading the request."""
        return next(self._replies, None)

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
            return Stream(self._start, timeout)
        except (ValueError, RuntimeError):  # The channel is closed, or Python is ending and starts no thread.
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
