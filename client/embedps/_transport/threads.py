"""The threads in which a client's calls run.

Python raises a signal's exception, such as Ctrl-C's, in the main thread, between almost any two steps. If
that is within a `threading.Condition`, of which gRPC and the executors are full, its lock can stay taken
for good. So the main thread leaves all that to other threads, and touches only locks and queues written in C.
"""

import _thread
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")
_Inbox = SimpleQueue[Callable[[], None] | None]

_MOST_ASYNC_CALLS = 16
_MOST_IDLE_SECONDS = 10.0


class Threads:
    """Real threads, started when needed. Whatever the caller waits for goes through `start`."""

    def __init__(self) -> None:
        # One for each thread that waits for work.
        self._idle: list[_Inbox] = []
        self._background = ThreadPoolExecutor(_MOST_ASYNC_CALLS, "embedps-async")

    def start(self, work: Callable[[], None]) -> None:
        """Run `work`, which must not raise, in another thread; in this one if Python has none to give."""
        if sys.is_finalizing():
            return work()
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            try:
                # `Thread.start` waits on a condition.
                _thread.start_new_thread(_serve, (inbox, self._idle))
            except RuntimeError:
                return work()
        inbox.put(work)

    def start_watcher(self, work: Callable[[], None]) -> None:
        """For work that lasts as long as the connection. Python does not wait for it."""
        with suppress(RuntimeError):
            _thread.start_new_thread(work, ())

    def uninterrupted(self, work: Callable[..., T], *arguments: Any) -> T:
        """`work(*arguments)`, out of a signal's reach. Ctrl-C ends the wait for it, and not the work."""
        if not _in_main_thread():
            return work(*arguments)
        outcome = _Outcome()
        self.start(partial(outcome.fill, work, *arguments))
        return outcome.take()

    def at_once(self, work: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """`work` on all the items at the same time, each `uninterrupted`."""
        outcomes = [_Outcome() for _ in items]
        for outcome, item in zip(outcomes, items, strict=True):
            if outcome is outcomes[-1] and not _in_main_thread():
                outcome.fill(work, item)
            else:
                self.start(partial(outcome.fill, work, item))
        return [outcome.take() for outcome in outcomes]

    def in_background(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """For async calls. A few run at a time, and Python waits for them before it ends."""
        once = [work]
        try:
            return self.uninterrupted(self._background.submit, lambda: once.pop()(*arguments))
        except RuntimeError:
            # Executors take no work once the main thread has ended.
            future: Future[T] = Future()
        try:
            future.set_result(once.pop()(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        """Waits for the work in the background."""
        self._background.shutdown()
        with suppress(IndexError):
            while True:
                self._idle.pop().put(None)


def _in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while True:
        try:
            work = inbox.get(timeout=_MOST_IDLE_SECONDS)
        except Empty:
            # If the inbox has been taken, work is on its way.
            with suppress(ValueError):
                return idle.remove(inbox)
            continue
        if work is None:
            return
        work()
        del work
        idle.append(inbox)


class _Outcome:
    """A result or an exception, on its way from one thread to another."""

    def __init__(self) -> None:
        self._result: SimpleQueue[Any] = SimpleQueue()
        self._raised: list[BaseException] = []

    def fill(self, work: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._result.put(work(*arguments))
        except BaseException as error:
            self._raised.append(error)
            self._result.put(None)

    def take(self) -> Any:
        result = self._result.get()
        if self._raised:
            # Popped, or its traceback would tie the call's buffers up in a reference cycle.
            raise self._raised.pop()
        return result
