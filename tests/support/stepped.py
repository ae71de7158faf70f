"""A machine for one thread: background work advances only when the test says, in the same order every run."""

from random import Random

from embedps._core.clock import Clock
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Threads
from tests.support.watched_disk import WatchedDisk


class Halted(BaseException):
    """In place of the end of the process."""


class StillClock(Clock):
    now = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return 1.7e9 + self.now

    def sleep(self, seconds):
        self.now += seconds


class SteppedThreads(Threads):
    def __init__(self, clock):
        self._clock = clock
        # For each worker, what says whether it can go on.
        self._workers = {}
        # Called wherever work that runs in its caller's thread lets other work in.
        self.between_steps = lambda: None

    def start(self, name, steps):
        """Every worker begins by waiting for work."""
        self._workers[steps] = self._after(next(steps))

    def run(self, steps):
        for pause in steps:
            self.between_steps()
            if pause is not None:
                self.wait(*pause)

    def wait(self, until, seconds=None):
        while not until() and self.step():
            pass
        if not until():
            assert seconds is not None, "nothing can end this wait"
            self._clock.sleep(seconds)
        return bool(until())

    def wake(self):
        pass

    def step(self):
        """One step of each worker that is ready. Returns whether there was any."""
        ready = [steps for steps, can_go_on in self._workers.items() if can_go_on()]
        for steps in ready:
            del self._workers[steps]
            for pause in steps:
                self._workers[steps] = self._after(pause)
                break
        return bool(ready)

    def _after(self, pause):
        if pause is None:
            return lambda: True
        deadline = self._clock.now + (float("inf") if pause.seconds is None else pause.seconds)
        return lambda: pause.until() or self._clock.now >= deadline

    def settle(self):
        while self.step():
            pass


def _halt(reason):
    raise Halted(reason)


def stepped_machine(disk=None, seed=None):
    clock = StillClock()
    return Machine(clock, Random(seed), disk or WatchedDisk(), SteppedThreads(clock), _halt)
