"""Local rows: keeping them fresh, and reading them."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure, at_most
from benchmarks.harness.rounds import Contender, calling, training
from benchmarks.harness.workload import numbered_ids, scramble
from embedps import Rows

_READERS = "benchmarks.contenders.readers"
_DELTA_ROWS = 1000


def _deltas(count: int, dim: int) -> Contender:
    """Each erases a tenth as many rows as it puts, and a tenth of those that it puts are new."""
    rows = Rows(numbered_ids(0, count), np.ones((count, dim), np.float32))
    len(rows)
    random, values, waiting = np.random.default_rng(0), np.ones((_DELTA_ROWS, dim), np.float32), []

    def prepare() -> None:
        ids, erased = (scramble(random.integers(1.1 * count, size=_DELTA_ROWS // each)) for each in (1, 10))
        waiting.append(Rows(ids, values, erased=erased, full=False))

    return calling(lambda: rows.apply(waiting.pop()), before=prepare)


def small_delta(bench: Bench) -> Iterator[Figure]:
    """Total time of 7,500 deltas of 1,000 rows, which has 10 million rows copied three times."""
    sizes = {"1 million": bench.scaled(1e6), "10 million": bench.scaled(1e7)}
    contenders = {name: _deltas(count, bench.workload.dim) for name, count in sizes.items()}
    timings = bench.alternate(contenders, rounds=5, steps=bench.scaled(1500))
    means = {name: float(np.mean(timings.rounds[name])) for name in sizes}
    for name, mean in means.items():
        yield Figure(name, 1e3 * mean, "ms", note=f"the longest took {np.max(timings.rounds[name]):.2f} s")
    yield Figure("time on 10 million / 1 million", means["10 million"] / means["1 million"], "x", at_most(2))


def lookup(bench: Bench) -> Iterator[Figure]:
    """The reference step's ids in 2 million local rows, against `nn.Embedding` on their row numbers."""
    workload = bench.workload
    kinds = {"nn.Embedding": ("Plain",), "Rows": ("Local", "float32"), "Rows, int8": ("Local", "int8")}
    kinds["frozen"] = ("Frozen",)
    contenders = {
        name: training(
            bench.worker(f"{_READERS}:{kind}", workload, *more),
            lambda step, name=name: (np.asarray if name == "nn.Embedding" else scramble)(
                workload.batch(step) % workload.capacity
            ),
        )
        for name, (kind, *more) in kinds.items()
    }
    timings = bench.alternate(contenders, rounds=15, steps=10)
    yield from timings.times()
    for name in list(kinds)[1:]:
        yield timings.time_ratio(name, "nn.Embedding", at_most(2) if name == "Rows" else None)


CASES = [small_delta, lookup]
