"""Long work as steps, so that it can run in a thread or be interleaved by a simulation."""

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Pause(NamedTuple):
    """Asks for no further step until this holds, or the time has passed."""

    until: Callable[[], object]
    seconds: float | None


# A generator that yields, with no lock held, wherever other work may come between.
Steps = Iterator[Pause | None]


class Threads:
    def __init__(self) -> None:
        self._changed = threading.Condition()

    def apart(self) -> "Threads":
        """Others, for work that waits often: `wake` reaches only the waiters of its own."""
        return Threads()

    def start(self, name: str, steps: Steps) -> None:
        """Run `steps` beside the caller."""
        threading.Thread(target=self.run, args=(steps,), name=f"embedps-{name}", daemon=True).start()

    def run(self, steps: Steps) -> None:
        """Run `steps` to their end."""
        try:
            for pause in steps:
                self.wake()
                if pause is not None:
                    self.wait(*pause)
        finally:
            self.wake()

    def wait(self, until: Callable[[], object], seconds: float | None = None) -> bool:
        """Whether `until()` came true in time. It is asked again after every step, and at `wake`."""
        with self._changed:
            return bool(self._changed.wait_for(until, seconds))

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class Turn:
    """A lock whose holder may wait for other work."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._lock = threads.apart(), threading.Lock()

    def take(self, seconds: float) -> bool:
        while not self._lock.acquire(blocking=False):
            if not self._threads.wait(lambda: not self._lock.locked(), seconds):
                return False
        return True

    def give_back(self) -> None:
        self._lock.release()
        self._threads.wake()
