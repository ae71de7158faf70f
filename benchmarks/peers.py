"""The reference step: embedps beside what its users would otherwise run."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from benchmarks.contenders.peer_list import PEERS, start_peer
from benchmarks.harness.bench import BFLOAT16, GRPC, SHARED_MEMORY, Bench
from benchmarks.harness.figures import Figure, at_least, at_most, not_run
from benchmarks.harness.rounds import training
from benchmarks.harness.worker import NotInstalled
from benchmarks.harness.workload import adagrad_movement, map_to_rows

_WARMUP, _STEPS = 5, 5
_CHECKED_ROWS = 2000
# One step moves a value by about 0.05. Sums in another order differ by float32's rounding.
_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-4, 5e-3

_OURS = {transport: f"embedps, {transport}" for transport in (SHARED_MEMORY, GRPC, BFLOAT16)}
_GROWING = "embedps, shared memory, from empty"
# Our transport, the peer, and how many times its speed we aim for.
_COMPARISONS = [
    (SHARED_MEMORY, "fbgemm", at_least(1.2)),
    (SHARED_MEMORY, "embedding", None),
    (SHARED_MEMORY, "rpc-local", at_least(3)),
    (GRPC, "rpc-tcp", at_least(1.5)),
    (GRPC, "tfra", at_least(2)),
    (GRPC, "redis", at_least(8)),
]


def reference_step(bench: Bench) -> Iterator[Figure]:
    """Look up 4,096 x 26 ids and push a gradient for each; journal on."""
    batches = np.stack([bench.workload.batch(step) for step in range(_WARMUP + bench.rounds() * _STEPS)])
    rows, distinct = map_to_rows(list(batches))
    # The peers cannot evict, so many rounds need a larger table for rows to stay comparable.
    workload = replace(bench.workload, capacity=max(bench.workload.capacity, round(distinct * 1.1)))

    site = bench.shared_cluster()
    entrants = {name: (site.trainer(transport, workload), batches) for transport, name in _OURS.items()}
    entrants[_GROWING] = site.trainer(SHARED_MEMORY, workload, table=site.table(workload)), batches
    missing = {}
    with ThreadPoolExecutor(len(PEERS)) as pool:
        starts = {peer: pool.submit(start_peer, bench, key, workload) for key, peer in PEERS.items()}
    for peer, start in starts.items():
        try:
            entrants[peer.name] = start.result(), rows if peer.takes_rows else batches
        except NotInstalled as error:
            missing[peer.name] = str(error)

    contenders = {name: training(worker, inputs.__getitem__) for name, (worker, inputs) in entrants.items()}
    timings = bench.alternate(contenders, steps=_STEPS, warmup=_WARMUP)
    yield from timings.times()
    for transport, key, target in _COMPARISONS:
        ours, theirs = _OURS[transport], PEERS[key].name
        if theirs in missing:
            yield not_run(f"speed of {ours} / {theirs}", missing[theirs], target)
        else:
            yield timings.speed_ratio(ours, theirs, target)
    yield timings.speed_ratio(_OURS[BFLOAT16], _OURS[GRPC], at_least(1.3))

    # Drawn by position, so that hot ids are checked as well as rare ones.
    positions = np.random.default_rng(0).integers(batches.size, size=_CHECKED_ROWS)
    ids, first = np.unique(batches.ravel()[positions], return_index=True)
    expected = adagrad_movement(ids, list(batches), workload.gradients())
    for name, (worker, inputs) in entrants.items():
        moved = worker.call("movement", inputs.ravel()[positions[first]])
        tolerance = at_most(_BFLOAT16_TOLERANCE if name == _OURS[BFLOAT16] else _TOLERANCE)
        largest = float(np.abs(moved - expected).max())
        yield Figure(f"rows of {name}: largest error", largest, target=tolerance, is_check=True)


CASES = [reference_step]
