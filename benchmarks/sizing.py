"""What a step costs the trainer and the shards, as a model fitted to some runs and tried on others."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.harness.bench import SOCKET, Bench
from benchmarks.harness.figures import Figure
from benchmarks.harness.totals import SHARDS_CPU, TRAINER_CPU, Totals
from benchmarks.harness.workload import Workload

# Shards, dim, and the share of the reference batch.
_Run = tuple[int, int, float]
_FITTED: list[_Run] = [
    (2, 8, 1),
    (2, 64, 1),
    (2, 64, 1 / 4),
    (2, 8, 1 / 16),
    (12, 8, 1 / 16),
    (12, 64, 1 / 4),
]
_TRIED: list[_Run] = [(shards, 32, 1) for shards in (1, 2, 4, 8, 16)]
_TERMS = (("fixed", "ms", 1e3), ("per shard", "ms", 1e3), ("per id", "ns", 1e9), ("per value", "ns", 1e9))


def cpu_per_step(bench: Bench) -> Iterator[Figure]:
    """CPU time = fixed + per shard + per distinct id + per value of their rows; the modules, over sockets."""
    measured = {run: _measure(bench, run) for run in _FITTED + _TRIED}
    for what in (TRAINER_CPU, SHARDS_CPU):
        seconds = {run: totals.mean("run", what) for run, totals in measured.items()}
        # Dividing by the time weighs relative errors, so that the largest step does not decide alone.
        weighed = np.array([_terms(bench, run) / seconds[run] for run in _FITTED])
        costs = np.linalg.lstsq(weighed, np.ones(len(_FITTED)), rcond=None)[0]
        for (term, unit, factor), cost in zip(_TERMS, costs, strict=True):
            yield Figure(f"{what}: {term}", factor * cost, unit)
        for run in _TRIED:
            model = float(_terms(bench, run) @ costs)
            note = f"the model gives {1e3 * model:.1f} ms, {model / seconds[run] - 1:+.0%}"
            yield Figure(
                f"{what}: the reference step on {run[0]} shard(s)", 1e3 * seconds[run], "ms", note=note
            )


def _workload(bench: Bench, run: _Run) -> Workload:
    _, dim, share = run
    return replace(bench.workload, dim=dim, samples=max(round(share * bench.workload.samples), 1))


def _terms(bench: Bench, run: _Run) -> np.ndarray:
    workload = _workload(bench, run)
    ids = len(np.unique(workload.batch(0)))
    return np.array([1, run[0], ids, ids * workload.dim], float)


def _measure(bench: Bench, run: _Run) -> Totals:
    """One cluster at a time: all of them would not fit in memory."""
    with bench.apart() as own:
        return own.totals({"run": own.new_cluster(shards=run[0]).entrant(SOCKET, _workload(bench, run))})


CASES = [cpu_per_step]
