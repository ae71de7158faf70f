"""Which of a pool's threads wait for the network."""

import threading

# One takes the next event while the other listens on. With more, each large message would wake them all.
_MOST_POLLERS = 2


class Pollers:
    """The other idle threads sleep, and the one that worked last is the first to be woken."""

    def __init__(self) -> None:
        self._count = 0
        self._sleepers: list[threading.Lock] = []
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._count < _MOST_POLLERS:
                self._count += 1
                return
            self._sleepers.append(asleep := threading.Lock())
            asleep.acquire()
        asleep.acquire()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._count == 1 and self._sleepers:
                self._sleepers.pop().release()
            else:
                self._count -= 1
