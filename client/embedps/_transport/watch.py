"""Looks for a new primary while calls wait: one that is frozen or cut off never makes them fail."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from embedps._core.clock import Clock
from embedps._transport.runtime import Runtime

T = TypeVar("T")

_LOOK_SECONDS = 0.25


class _Waiting:
    """Lives for as long as its call's frame, so that Ctrl-C can leave none behind."""


class Watch:
    def __init__(self, runtime: Runtime, relocate: Callable[[], None]) -> None:
        self._clock, self._relocate = runtime.clock, weakref.WeakMethod(relocate)
        # When each call began.
        self._waiting: dict[weakref.ref[_Waiting], float] = {}
        self._is_closed = False
        runtime.threads.start_watcher(lambda: self._work(runtime.clock))

    def over(self, work: Callable[..., T], *arguments: Any) -> T:
        waiting = _Waiting()
        key = weakref.ref(waiting)
        try:
            self._waiting[key] = self._clock.monotonic()
            return work(*arguments)
        finally:
            self._waiting.pop(key, None)

    def _work(self, clock: Clock) -> None:
        while not self._is_closed and self._relocate() is not None:
            clock.sleep(_LOOK_SECONDS)
            for key in self._waiting.copy():
                if key() is None:
                    self._waiting.pop(key, None)
            now = clock.monotonic()
            if now - min(self._waiting.copy().values(), default=now) >= _LOOK_SECONDS:
                self._look()

    def _look(self) -> None:
        if (relocate := self._relocate()) is not None and not self._is_closed:
            relocate()

    def close(self) -> None:
        self._is_closed = True
