"""A client that keeps calling while something else happens, and notes how long each call took."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import embedps
from benchmarks.harness.workload import Ids, Workload, scramble


class SteadyCaller:
    """Looks up and pushes `ids` ids at a time, drawn evenly from the table's first `rows`."""

    def __init__(self, connection: dict[str, Any], table: str, rows: int, ids: int, pause: float) -> None:
        self._client = embedps.connect(**connection)
        self._table, self._rows, self._pause = self._client.table(table), rows, pause
        self._gradients = np.ones((ids, *self._table.spec.value_shape), np.float32)
        self._random, self._stopping = np.random.default_rng(ids), threading.Event()
        self._thread = ThreadPoolExecutor(1)

    def start(self) -> None:
        self._stopping.clear()
        self._calling = self._thread.submit(self._call_until_stopped)

    def stop(self) -> list[tuple[float, float]]:
        """When each call began and ended, by `time.monotonic`."""
        self._stopping.set()
        return self._calling.result()

    def _batch(self, _step: int) -> Ids:
        return scramble(self._random.integers(self._rows, size=len(self._gradients)))

    def _call_until_stopped(self) -> list[tuple[float, float]]:
        calls = []
        while not self._stopping.wait(self._pause):
            ids = self._batch(len(calls) // 2)
            start = time.monotonic()
            lookup = self._table.lookup(ids)
            middle = time.monotonic()
            self._table.push_gradient(lookup, self._gradients)
            calls += [(start, middle), (middle, time.monotonic())]
        return calls

    def close(self) -> None:
        self._client.close()


class SteadyTrainer(SteadyCaller):
    """The reference step. Batches take too long to draw, so they come round again, with other rare ids."""

    _BATCHES, _COMMON_IDS = 100, 10_000

    def __init__(self, connection: dict[str, Any], table: str, workload: Workload) -> None:
        super().__init__(connection, table, workload.capacity, workload.samples * workload.features, 0.0)
        self._gradients = workload.gradients().reshape(self._gradients.shape)
        self._numbers = [workload.numbers(step).ravel() for step in range(self._BATCHES)]
        self._is_rare = [each % workload.vocabulary >= self._COMMON_IDS for each in self._numbers]

    def _batch(self, step: int) -> Ids:
        rounds, position = divmod(step, self._BATCHES)
        return scramble(self._numbers[position] + self._is_rare[position] * (rounds << 40))
