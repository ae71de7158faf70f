"""What every contender has in common."""

import time
from abc import ABC, abstractmethod
from typing import Any


class Trainer(ABC):
    """Lives in a worker, where it times its own steps."""

    @abstractmethod
    def step(self, batch: Any) -> object:
        """The timed work: usually a lookup and then a push, both awaited."""

    def prepare(self, batch: Any) -> Any:
        """Untimed: puts a batch in the form that a data loader would hand to `step`."""
        return batch

    def load(self, batches: list[Any]) -> None:
        self._batches = [self.prepare(batch) for batch in batches]

    def run(self) -> list[float]:
        seconds, cpu_before = [], time.process_time()
        for batch in self._batches:
            start = time.perf_counter()
            self.step(batch)
            seconds.append(time.perf_counter() - start)
        self._cpu_seconds = time.process_time() - cpu_before
        return seconds

    def cpu_seconds(self) -> float:
        """What the last run took of this process, in all its threads."""
        return self._cpu_seconds
