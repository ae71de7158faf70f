"""The streams of calls that a shard keeps open. Each holds a thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MAX_STREAMS = 64


class Streams:
    def __init__(self) -> None:
        self._contexts: set[Any] = set()
        self._lock = threading.Lock()
        self._closed = False

    @contextmanager
    def keep(self, context: Any) -> Iterator[bool]:
        """Whether this stream may stay open after its first call."""
        with self._lock:
            if kept := len(self._contexts) < MAX_STREAMS and not self._closed:
                self._contexts.add(context)
        try:
            yield kept
        finally:
            with self._lock:
                self._contexts.discard(context)

    def close(self) -> None:
        """A stopping server would otherwise wait for idle streams. Clients repeat what was under way."""
        with self._lock:
            self._closed = True
            for context in self._contexts:
                context.cancel()
