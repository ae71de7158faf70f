"""Keeps gRPC still while the process forks, as a data loader does for its workers.

If any thread is inside gRPC at that moment, the child may abort before it runs a line of its own. Calls for
rows are held back; those to the coordinator, and for a status, are too rare to be worth it.
"""

import os
import threading
from typing import Any

# A fork goes ahead after this long, whatever a shard is doing.
_PATIENCE = 2.0


class _Traffic:
    """Wrap calls in `with traffic:`, and `watch` the streams that outlast them."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._calls = self._forks = 0
        self._streams: set[Any] = set()

    def __enter__(self) -> None:
        with self._changed:
            while self._forks:
                self._changed.wait()
            self._calls += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._calls -= 1
            if self._forks:
                self._changed.notify_all()

    def watch(self, stream: Any) -> None:
        self._streams.add(stream)
        stream.add_done_callback(self._ended)

    def _ended(self, stream: Any) -> None:
        with self._changed:
            self._streams.discard(stream)
            self._changed.notify_all()

    def _pause(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._calls, _PATIENCE)
            for stream in self._streams.copy():
                stream.cancel()
            self._changed.wait_for(lambda: not self._streams, _PATIENCE)

    def _resume(self) -> None:
        with self._changed:
            # Python runs this even if `_pause` was interrupted.
            self._forks = max(self._forks - 1, 0)
            self._changed.notify_all()


traffic = _Traffic()
