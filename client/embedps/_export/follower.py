"""Rows that keep themselves up to date with their table."""

import os
import threading
import time
import weakref
from typing import Any, Self

from embedps._core.errors import CursorExpired, Error, InvalidArgument
from embedps._core.locking import under_lock
from embedps._export.export import export_rows
from embedps._export.rows import Rows
from embedps._transport.connection import Connection


class Follower(Rows):
    """From `table.follow`. It reads like `Rows`; a reader never waits for it, and never sees half a delta.

    It follows until `close`, the end of its `with` block, or its client's. Its rows stay readable after that.
    """

    def __init__(self, connection: Connection, incarnation: int, interval: float, dtype: str) -> None:
        super().__init__([], [])
        self._source, self._dtype, self._pid = (connection, incarnation), dtype, os.getpid()
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._refresh()
        # It ends too when nothing else refers to this object.
        weakref.finalize(self, self._stopped.set)
        work = (weakref.ref(self), self._stopped, interval)
        threading.Thread(target=_follow, args=work, name="embedps-follow", daemon=True).start()

    @property
    def staleness(self) -> float:
        """Seconds. Every change that was acknowledged longer ago than this is in the rows."""
        return time.monotonic() - self._fresh_at

    @property
    def error(self) -> Exception | None:
        """Why the last refresh failed, or None. It keeps trying, and serves the older rows meanwhile."""
        if os.getpid() != self._pid:
            return Error(
                "a forked process has the rows, and nothing to refresh them; call follow after the fork"
            )
        return self._failure

    def _refresh(self) -> None:
        began = time.monotonic()
        try:
            change = export_rows(*self._source, self.cursor, self._dtype)
        except CursorExpired:
            change = export_rows(*self._source, None, self._dtype)
        under_lock(self._applying, self._take, change, began)

    def _take(self, change: Rows, began: float) -> None:
        if not self._stopped.is_set():
            self._apply(change)
            self._fresh_at, self._failure = began, None

    def apply(self, delta: Rows) -> None:
        raise InvalidArgument("a follower applies its own deltas; copy.copy gives Rows that take yours")

    def close(self) -> None:
        """The rows do not change after this returns."""
        under_lock(self._applying, self._stopped.set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is plain `Rows`, as of now."""
        return self._snapshot().__reduce__()


def _follow(reference: weakref.ref[Follower], stopped: threading.Event, interval: float) -> None:
    while not stopped.wait(interval) and (follower := reference()) is not None:
        try:
            follower._refresh()
        except Exception as error:
            follower._failure = error.with_traceback(None)
            if follower._source[0].is_closed:
                return
        del follower
