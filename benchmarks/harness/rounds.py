"""Times contenders in turns, so that a machine whose speed drifts treats them alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness.figures import Figure, Target, median_of
from benchmarks.harness.machine import wait_until_idle
from benchmarks.harness.worker import Worker

# Takes the steps with these numbers, and returns the seconds that each took.
Contender = Callable[[range], list[float]]


def training(worker: Worker, batch: Callable[[int], Any]) -> Contender:
    """The `Trainer` in that worker, given `batch(step)` for each step before its clock starts."""

    def turn(steps: range) -> list[float]:
        worker.call("load", [batch(step) for step in steps])
        return list(worker.call("run"))

    return turn


def calling(action: Callable[[], object], before: Callable[[], object] = lambda: None) -> Contender:
    """An action in this process. `before` precedes each call and is not timed."""

    def once() -> float:
        before()
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return lambda steps: [once() for _ in steps]


@dataclass
class Timings:
    # By contender: for each round, the seconds of each step.
    rounds: dict[str, list[list[float]]] = field(default_factory=dict)

    def medians(self, name: str) -> list[float]:
        return [statistics.median(seconds) for seconds in self.rounds[name]]

    def times(self) -> Iterator[Figure]:
        for name in self.rounds:
            yield median_of(name, [1e3 * seconds for seconds in self.medians(name)], "ms")

    def time_ratio(self, name: str, baseline: str, target: Target | None = None) -> Figure:
        return median_of(f"time of {name} / {baseline}", self._ratios(name, baseline), "x", target)

    def speed_ratio(self, name: str, baseline: str, target: Target | None = None) -> Figure:
        return median_of(f"speed of {name} / {baseline}", self._ratios(baseline, name), "x", target)

    def _ratios(self, above: str, below: str) -> list[float]:
        return [a / b for a, b in zip(self.medians(above), self.medians(below), strict=True)]


def alternate(
    contenders: Mapping[str, Contender],
    *,
    rounds: int,
    steps: int,
    warmup: int,
    until: Callable[[], bool] = lambda: False,
) -> Timings:
    """Gives each contender `warmup` untimed steps, then one turn of `steps` per round.

    All take the same step numbers. The order reverses every round, and a turn starts only once every
    process is idle. `until` is asked after each round, and can end the run early.
    """
    for turn in contenders.values() if warmup else ():
        turn(range(warmup))
    timings = Timings({name: [] for name in contenders})
    order = list(contenders)
    for first in itertools.islice(itertools.count(warmup, steps), rounds):
        for name in order:
            wait_until_idle()
            timings.rounds[name].append(contenders[name](range(first, first + steps)))
        if until():
            break
        order.reverse()
    return timings
