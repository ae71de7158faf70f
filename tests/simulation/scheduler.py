"""Threads and time for a whole cluster, as greenlets in one thread."""

import heapq
import itertools

from greenlet import GreenletExit, getcurrent, greenlet

from embedps._core.clock import Clock
from embedps._transport import threads as client_threads
from embedps_server.machine.threads import Threads


class Scheduler:
    def __init__(self, random):
        self.random, self.now = random, 0.0
        self._events, self._order = [], itertools.count()
        self.hub = getcurrent()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds, until=lambda: False):
        """Whether `until()` came true in that time. It is asked every tenth of a second."""
        end, events = self.now + seconds, self._events
        while self.now < end and not until():
            stop = min(self.now + 0.1, end)
            while events and events[0][0] <= stop:
                self.now, _, action, arguments = heapq.heappop(events)
                action(*arguments)
            self.now = stop
        return bool(until())


class _Sleep:
    """One wait of one task."""

    __slots__ = ("is_over", "task")

    def __init__(self):
        self.task, self.is_over = getcurrent(), False


class Process(Clock):
    """Tasks that pause and die together. It is their clock too, which runs at a rate of its own."""

    def __init__(self, scheduler, name, drift=0.0):
        self.scheduler, self.name = scheduler, name
        self.is_alive, self.paused_until = True, 0.0
        self._rate = 1 + scheduler.random.uniform(-drift, drift)
        self._offset = scheduler.random.uniform(0, 1e5)
        self._tasks = {}

    def monotonic(self):
        return self._offset + self._rate * self.scheduler.now

    def time(self):
        return 1.7e9 + self.monotonic()

    def sleep(self, seconds):
        self.block(_Sleep(), seconds)

    def spawn(self, work, *arguments):
        def run():
            try:
                work(*arguments)
            finally:
                self._tasks.pop(getcurrent(), None)

        if self.is_alive:
            sleep = _Sleep()
            sleep.task = greenlet(run, self.scheduler.hub)
            self._tasks[sleep.task] = None
            self.wake(sleep)

    def block(self, sleep, seconds):
        if not self.is_alive:
            raise GreenletExit
        if seconds is not None:
            self.scheduler.after(max(seconds, 1e-6) / self._rate, self._resume, sleep)
        self.scheduler.hub.switch()

    def wake(self, sleep):
        """Not at once, so that the seed decides who comes first."""
        self.scheduler.after(self.scheduler.random.random() * 2e-4, self._resume, sleep)

    def _resume(self, sleep):
        if sleep.is_over or not self.is_alive:
            return
        if (left := self.paused_until - self.scheduler.now) > 0:
            return self.scheduler.after(left + self.scheduler.random.random() * 0.01, self._resume, sleep)
        sleep.is_over = True
        sleep.task.switch()

    def die(self):
        """Its tasks unwind later, when they can no longer reach a disk or the network."""
        self.is_alive = False
        self.scheduler.after(0, self.unwind)

    def unwind(self):
        self.is_alive = False
        while self._tasks:
            if task := self._tasks.popitem()[0]:
                task.throw()


class Signal(Threads):
    """A server's `Threads`. As with the real ones, a waiter looks again only at `wake`."""

    def __init__(self, process):
        self._process, self._waiters = process, {}

    def apart(self):
        return Signal(self._process)

    def start(self, name, steps):
        self._process.spawn(self._run_beside, steps)

    def _run_beside(self, steps):
        try:
            for pause in steps:
                self.wake()
                if pause is None:
                    self._process.sleep(self._process.scheduler.random.random() * 0.02)
                else:
                    self.wait(*pause)
        finally:
            steps.close()
            self.wake()

    def wait(self, until, seconds=None):
        process = self._process
        end = None if seconds is None else process.monotonic() + seconds
        while not until():
            if end is not None and process.monotonic() >= end - 1e-7:
                return False
            self._waiters[sleep := _Sleep()] = until
            try:
                process.block(sleep, None if end is None else end - process.monotonic())
            finally:
                self._waiters.pop(sleep, None)
        return True

    def wake(self):
        for sleep, until in list(self._waiters.items()):
            if self._process.is_alive and until():
                del self._waiters[sleep]
                self._process.wake(sleep)


class ClientThreads(client_threads.Threads):
    def __init__(self, process):
        self._process = process

    def start_watcher(self, work):
        self._process.spawn(work)

    def uninterrupted(self, work, *arguments):
        return work(*arguments)

    def at_once(self, work, items):
        if len(items) == 1:
            return [work(items[0])]
        results, ended = {}, Signal(self._process)

        def run(position):
            results[position] = work(items[position])
            ended.wake()

        for position in range(len(items)):
            self._process.spawn(run, position)
        ended.wait(lambda: len(results) == len(items))
        return [results[position] for position in range(len(items))]

    def close(self):
        pass
