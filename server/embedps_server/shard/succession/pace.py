"""Slows a source's changes while they outrun its heirs, who would otherwise never be nearly done."""

import threading

from embedps_server.machine.machine import Machine

# The longest that one call waits, and for how long after a page the heirs count as still at work.
_LONGEST_WAIT_SECONDS, _LAPSE_SECONDS = 0.25, 0.3
_MOST_IDS = 1 << 18


class Pace:
    """Each page that an heir takes allows calls so many ids. It needs no lock of the shard's."""

    def __init__(self, machine: Machine) -> None:
        self._now, self._threads = machine.clock.monotonic, machine.threads.apart()
        self._lock, self._allowed, self._lapses_at = threading.Lock(), 0.0, 0.0
        self.is_on = False

    def allow(self, ids: float) -> None:
        with self._lock:
            self._allowed = min(self._allowed * self.is_on + ids, _MOST_IDS)
            self._lapses_at, self.is_on = self._now() + _LAPSE_SECONDS, True
        self._threads.wake()

    def spend(self, ids: int) -> None:
        """It waits until they are allowed."""
        with self._lock:
            left = self._lapses_at - self._now()
            self._allowed, self.is_on = max(self._allowed - ids, -_MOST_IDS), left > 0
        if left > 0:
            self._threads.wait(lambda: self._allowed >= 0, min(left, _LONGEST_WAIT_SECONDS))
