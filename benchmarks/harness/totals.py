"""Long runs by total time, so that snapshots count, with the CPU time of the trainer and of the shards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness import machine
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.rounds import alternate, training
from benchmarks.harness.worker import Worker

# What is added up.
TIME, TRAINER_CPU, SHARDS_CPU = "time", "trainer's CPU time", "shards' CPU time"


@dataclass
class Entrant:
    """The `Trainer` in a worker. Its shards must serve nobody else."""

    worker: Worker
    batch: Callable[[int], Any]
    shard_pids: Sequence[int] = ()
    # By what is added up: for each turn, seconds per step.
    turns: dict[str, list[float]] = field(default_factory=lambda: {TIME: [], TRAINER_CPU: [], SHARDS_CPU: []})

    def take_turn(self, steps: range) -> list[float]:
        before = machine.cpu_seconds(self.shard_pids)
        seconds = training(self.worker, self.batch)(steps)
        at_end = machine.cpu_seconds(self.shard_pids)
        machine.wait_until_idle()
        after = machine.cpu_seconds(self.shard_pids)
        # What the shards have left to do, such as the rest of a snapshot, is part of the turn.
        self.turns[TIME].append((sum(seconds) + after - at_end) / len(steps))
        self.turns[TRAINER_CPU].append(self.worker.call("cpu_seconds") / len(steps))
        self.turns[SHARDS_CPU].append((after - before) / len(steps))
        return seconds


class Totals:
    """Runs the entrants from step `first` on. The first `warmup_rounds` are not counted."""

    def __init__(
        self, entrants: Mapping[str, Entrant], rounds: int, steps: int, warmup_rounds: int, first: int = 0
    ) -> None:
        def from_first(entrant: Entrant) -> Callable[[range], list[float]]:
            return lambda turn: entrant.take_turn(range(first + turn.start, first + turn.stop))

        turns = {name: from_first(entrant) for name, entrant in entrants.items()}
        alternate(turns, rounds=warmup_rounds + rounds, steps=steps, warmup=0)
        self._turns = {
            (name, what): seconds[-rounds:]
            for name, entrant in entrants.items()
            for what, seconds in entrant.turns.items()
        }
        self._names = list(entrants)

    def mean(self, name: str, what: str = TIME) -> float:
        """Seconds per step."""
        return sum(self._turns[name, what]) / len(self._turns[name, what])

    def times(self) -> Iterator[Figure]:
        for name in self._names:
            rounds = [1e3 * seconds for seconds in self._turns[name, TIME]]
            cpu = [(what, 1e3 * self.mean(name, what)) for what in (TRAINER_CPU, SHARDS_CPU)]
            note = ", ".join(f"{what} {each:.1f} ms" for what, each in cpu if each)
            yield Figure(name, 1e3 * self.mean(name), "ms", spread=(min(rounds), max(rounds)), note=note)

    def lead(self, name: str, baseline: str, target: Target | None = None, what: str = TIME) -> Figure:
        """How many times as much the baseline takes."""
        pairs = zip(self._turns[baseline, what], self._turns[name, what], strict=True)
        rounds = [theirs / ours for theirs, ours in pairs]
        label = f"speed of {name} / {baseline}" if what == TIME else f"{what}: {baseline} / {name}"
        ratio = self.mean(baseline, what) / self.mean(name, what)
        return Figure(label, ratio, "x", target, (min(rounds), max(rounds)))
