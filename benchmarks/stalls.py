"""How long calls wait while a shard copies its whole state."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.harness import machine
from benchmarks.harness.bench import GB, GRPC, SHARED_MEMORY, Bench
from benchmarks.harness.figures import Figure, Target, at_most
from benchmarks.harness.worker import Worker

_CALLER = "benchmarks.contenders.steady_caller:SteadyCaller"
_SMALL_IDS, _LARGE_IDS = 64, 50_000
_POLL_SECONDS = 0.02


class _Shard:
    """One shard with 2 GB, a client of small calls, and a trainer.

    Each kind of work is told whether the trainer goes on, and returns when it began.
    """

    def __init__(self, bench: Bench) -> None:
        self._folder = bench.folder()
        self._site = site = bench.new_cluster(shards=1, data_dir=self._folder)
        rows = bench.scaled(2 * GB / (2 * 4 * bench.workload.dim + 50))
        self._table = table = site.table(replace(bench.workload, capacity=rows), rows)
        self.size = table.stats().bytes
        (self._pid,) = site.shard_pids()
        self._small = bench.worker(_CALLER, site.connection(GRPC), table.name, rows, _SMALL_IDS, 0.001)
        large = min(bench.scaled(_LARGE_IDS), rows)
        self._trainer = bench.worker(_CALLER, site.connection(SHARED_MEMORY), table.name, rows, large, 0)
        self._running: set[Worker] = set()
        self._wait_until(lambda: not self._is_snapshotting())

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            time.sleep(_POLL_SECONDS)

    def _is_snapshotting(self) -> bool:
        return len(list(self._folder.glob("shard-0/snapshot-*"))) > 1

    def _has_replaced_journals(self) -> bool:
        journals, snapshots = (
            [int(path.stem.partition("-")[2]) for path in self._folder.glob(f"shard-0/{kind}-*")]
            for kind in ("journal", "snapshot")
        )
        return min(journals) < max(snapshots)

    def _snapshots(self) -> int:
        return self._site.client.status().shards[0].snapshots

    def _start(self, worker: Worker) -> None:
        if worker not in self._running:
            worker.call("start")
            self._running.add(worker)

    def _stop(self, worker: Worker) -> list[tuple[float, float]]:
        calls = worker.call("stop") if worker in self._running else []
        self._running.discard(worker)
        return list(calls)

    def nothing(self, _training: bool) -> float:
        began = time.monotonic()
        time.sleep(3)
        return began

    def snapshot(self, training: bool) -> float:
        """The trainer fills the journal until one is due."""
        self._wait_until(lambda: not self._is_snapshotting())
        self._start(self._trainer)
        self._wait_until(self._is_snapshotting)
        began, before = time.monotonic() - 2 * _POLL_SECONDS, self._snapshots()
        if not training:
            self._stop(self._trainer)
        self._wait_until(lambda: self._snapshots() > before or not self._is_snapshotting())
        self._wait_until(lambda: not self._has_replaced_journals())
        return began

    def checkpoint(self, _training: bool) -> float:
        began = time.monotonic()
        self._site.client.checkpoint("timed", overwrite=True)
        return began

    def clone(self, _training: bool) -> float:
        began = time.monotonic()
        self._table.clone("copy")
        return began

    def measure(self, work: Callable[[bool], float], training: bool) -> tuple[float, float, int]:
        """The longest small call and the work's own time in seconds, and the most extra bytes."""
        for worker in (self._small, self._trainer)[: 1 + training]:
            self._start(worker)
        time.sleep(0.5)
        before = machine.resident_bytes(self._pid)
        machine.reset_peak(self._pid)
        began = work(training)
        ended, extra = time.monotonic(), machine.peak_bytes(self._pid) - before
        self._stop(self._trainer)
        waits = [stop - start for start, stop in self._stop(self._small) if stop > began and start < ended]
        for table in self._site.client.tables():
            if table.name == "copy":
                extra -= table.stats().bytes
                self._site.client.drop_table("copy")
        time.sleep(0.2)
        self._wait_until(lambda: not self._is_snapshotting())
        return max(waits), ended - began, extra


def small_calls(bench: Bench) -> Iterator[Figure]:
    """The longest call of 64 ids during a snapshot, a checkpoint and a clone of 2 GB."""
    shard = _Shard(bench)
    yield Figure("state", shard.size / GB, "GB")
    for training in (False, True):
        for work in (shard.nothing, shard.snapshot, shard.checkpoint, shard.clone):
            name = work.__name__ + (", beside a trainer" if training else "")
            measure = partial(shard.measure, work, training)
            waits, seconds, extra = zip(*[measure() for _ in range(bench.rounds(3))], strict=True)
            spread, note = (1e3 * min(waits), 1e3 * max(waits)), f"it took up to {max(seconds):.1f} s"
            yield Figure(f"longest call: {name}", spread[1], "ms", Target("<", 100), spread, note)
            if work != shard.nothing:
                yield Figure(f"extra memory / state: {name}", max(extra) / shard.size, "x", at_most(0.25))


CASES = [small_calls]
