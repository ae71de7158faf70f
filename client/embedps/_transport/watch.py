"""Looks for a new primary while calls wait: one that is frozen or cut off never makes them fail."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from embedps._transport.runtime import Runtime

T = TypeVar("T")

_LOOK_SECONDS = 0.25


class _Waiting:
    """Lives for as long as its call's frame, so that Ctrl-C can leave none behind."""


class Watch:
    def __init__(self, runtime: Runtime, look: Callable[[], None]) -> None:
        self._clock, self._weak_look = runtime.clock, weakref.WeakMethod(look)
        # When each call began.
        self._waiting: dict[weakref.ref[_Waiting], float] = {}
        self._is_closed = False
        runtime.threads.start_watcher(self._work)

    def over(self, work: Callable[..., T], *arguments: Any) -> T:
        waiting = _Waiting()
        key = weakref.ref(waiting)
        try:
            self._waiting[key] = self._clock.monotonic()
            return work(*arguments)
        finally:
            self._waiting.pop(key, None)

    def _work(self) -> None:
        while not self._is_closed and self._weak_look() is not None:
            self._clock.sleep(_LOOK_SECONDS)
            for key in self._waiting.copy():
                if key() is None:
                    self._waiting.pop(key, None)
            now = self._clock.monotonic()
            if now - min(self._waiting.copy().values(), default=now) >= _LOOK_SECONDS:
                self._look()

    def _look(self) -> None:
        if (look := self._weak_look()) is not None and not self._is_closed:
            look()

    def close(self) -> None:
        self._is_closed = True
