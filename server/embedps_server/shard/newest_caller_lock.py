"""A lock for the coordinator's calls, of which only the newest is still wanted."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from embedps._core.errors import Unavailable


class NewestCallerLock:
    """One call runs and one waits, so those that a coordinator gave up on cannot use up the threads."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._newest = 0
        self._busy = False

    @property
    def is_held(self) -> bool:
        return self._busy

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._changed:
            self._newest = mine = self._newest + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._busy or self._newest != mine)
            if self._newest != mine:
                raise Unavailable("a newer call from the coordinator replaced this one")
            self._busy = True
        try:
            yield
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
