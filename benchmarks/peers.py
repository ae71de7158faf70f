"""The reference step through the PyTorch modules, beside what their users would otherwise run."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from benchmarks.contenders.peer_list import PEERS, start_peer
from benchmarks.harness.bench import GRPC, SHARED_MEMORY, SOCKET, TRANSPORTS, Bench
from benchmarks.harness.figures import Figure, Target, at_least, at_most, not_run
from benchmarks.harness.rounds import training
from benchmarks.harness.totals import TIME, TRAINER_CPU, Entrant
from benchmarks.harness.worker import NotInstalled
from benchmarks.harness.workload import MappedBatches, Workload, adagrad_movement

# Few enough that no table has had to give a row to another id.
_CHECKED_STEPS, _CHECKED_ROWS = 10, 2000
# One step moves a value by about 0.05. Sums in another order differ by float32's rounding.
_TOLERANCE = 1e-4

# Our transport, the peer, what is compared, and how many times ours we aim for the peer's to be.
_Comparison = tuple[str, str, str, Target | None]


def reference_step(bench: Bench) -> Iterator[Figure]:
    """Look up 4,096 x 26 ids and push a gradient for each; journal on."""
    comparisons: list[_Comparison] = [
        (SOCKET, "fbgemm", TIME, at_least(1.1)),
        (SOCKET, "fbgemm", TRAINER_CPU, at_least(2.5)),
        (SHARED_MEMORY, "fbgemm", TIME, at_least(1.3)),
        (GRPC, "fbgemm", TIME, None),
        (SOCKET, "embedding", TIME, None),
        (SHARED_MEMORY, "rpc-local", TIME, None),
        (SOCKET, "rpc-tcp", TIME, None),
        (SOCKET, "tfra", TIME, None),
        (SOCKET, "redis", TIME, None),
    ]
    yield from _compare(bench, bench.workload, comparisons)


def narrow_rows(bench: Bench) -> Iterator[Figure]:
    """The same with rows of 8 values."""
    yield from _compare(bench, replace(bench.workload, dim=8), _with_fbgemm(at_least(1.0)))


def wide_rows(bench: Bench) -> Iterator[Figure]:
    """The same with rows of 128 values."""
    yield from _compare(bench, replace(bench.workload, dim=128), _with_fbgemm(None))


def pooled(bench: Bench) -> Iterator[Figure]:
    """The same with each sample's 26 ids summed into one row."""
    yield from _compare(bench, bench.workload, _with_fbgemm(at_least(1.1)), pooling="sum")


def many_shards(bench: Bench) -> Iterator[Figure]:
    """The same on 16 shards."""
    yield from _compare(bench, bench.workload, [(SOCKET, "fbgemm", TRAINER_CPU, at_least(2.0))], shards=16)


def _with_fbgemm(on_one_host: Target | None) -> list[_Comparison]:
    return [(SHARED_MEMORY, "fbgemm", TIME, on_one_host), (SOCKET, "fbgemm", TIME, None)]


def _ours(transport: str) -> str:
    return f"embedps, {transport}"


def _compare(
    bench: Bench,
    workload: Workload,
    comparisons: Sequence[_Comparison],
    pooling: str | None = None,
    shards: int = 2,
) -> Iterator[Figure]:
    entrants = {
        _ours(transport): bench.new_cluster(shards=shards).entrant(transport, workload, pooling)
        for transport in TRANSPORTS
        if any(transport == each[0] for each in comparisons)
    }
    mapped, missing = MappedBatches(workload), {}
    with ThreadPoolExecutor(len(PEERS)) as pool:
        starts = {
            PEERS[key]: pool.submit(start_peer, bench, key, workload, *[True] * bool(pooling))
            for key in dict.fromkeys(each[1] for each in comparisons)
        }
    for peer, start in starts.items():
        try:
            entrants[peer.name] = Entrant(start.result(), mapped.rows if peer.takes_rows else mapped.ids)
        except NotInstalled as error:
            missing[peer.name] = str(error)

    checks = list(_check_rows(entrants, workload, pooling))
    totals = bench.totals(entrants, first=_CHECKED_STEPS)
    yield from totals.times()
    for transport, key, what, target in comparisons:
        ours, theirs = _ours(transport), PEERS[key].name
        if theirs in missing:
            yield not_run(f"{what} of {theirs} / {ours}", missing[theirs], target)
        else:
            yield totals.lead(ours, theirs, target, what)
    yield from checks


def _check_rows(entrants: Mapping[str, Entrant], workload: Workload, pooling: str | None) -> Iterator[Figure]:
    steps = range(_CHECKED_STEPS)
    batches, gradients = np.stack([workload.batch(step) for step in steps]), workload.gradients()
    if pooling:
        gradients = np.broadcast_to(gradients[:, :1], gradients.shape)
    # Drawn by position, so that hot ids are checked as well as rare ones.
    positions = np.random.default_rng(0).integers(batches.size, size=_CHECKED_ROWS)
    ids, first = np.unique(batches.ravel()[positions], return_index=True)
    expected = adagrad_movement(ids, list(batches), gradients)
    for name, entrant in entrants.items():
        training(entrant.worker, entrant.batch)(steps)
        given = np.stack([entrant.batch(step) for step in steps]).ravel()[positions[first]]
        largest = float(np.abs(entrant.worker.call("movement", given) - expected).max())
        yield Figure(f"rows of {name}: largest error", largest, target=at_most(_TOLERANCE), is_check=True)


CASES = [reference_step, narrow_rows, wide_rows, pooled, many_shards]
