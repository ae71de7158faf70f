"""The PyTorch modules."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import GRPC, TRANSPORTS, Bench
from benchmarks.harness.figures import Figure, at_least, at_most, median_of
from benchmarks.harness.rounds import Timings, training

_MODULES = "benchmarks.contenders.modules"
_DELAY_SECONDS = 0.005


def overhead(bench: Bench) -> Iterator[Figure]:
    """The reference step through `Embedding` and `SparseOptimizer`, against the bare client."""
    site, workload = bench.shared_cluster(), bench.workload
    workers = {}
    for transport in TRANSPORTS:
        workers[f"module, {transport}"] = site.trainer(transport, workload, kind=f"{_MODULES}:Module")
        workers[f"client, {transport}"] = site.trainer(transport, workload)
    timings = bench.alternate({name: training(worker, workload.batch) for name, worker in workers.items()})
    yield from timings.times()
    for transport in TRANSPORTS:
        yield timings.time_ratio(f"module, {transport}", f"client, {transport}", at_most(1.15))


def collection_overhead(bench: Bench) -> Iterator[Figure]:
    """26 features in 26 tables through `EmbeddingCollection`, against the bare client."""
    site, workload = bench.shared_cluster(), bench.workload
    share = replace(workload, capacity=workload.capacity // workload.features)
    kinds = {"module": f"{_MODULES}:Collection", "client": "benchmarks.contenders.variants:FeatureGroup"}
    workers = {}
    for transport in TRANSPORTS:
        for name, kind in kinds.items():
            tables = [site.table(share).name for _ in range(workload.features)]
            workers[f"{name}, {transport}"] = bench.worker(kind, site.connection(transport), tables, workload)
    timings = bench.alternate({name: training(worker, workload.batch) for name, worker in workers.items()})
    yield from timings.times()
    for transport in TRANSPORTS:
        yield timings.time_ratio(f"module, {transport}", f"client, {transport}", at_most(1.15))


def prefetch(bench: Bench) -> Iterator[Figure]:
    """A click model on the reference batch, 5 ms each way from its shards, with and without prefetch."""
    site, workload = bench.shared_cluster(), bench.workload
    shards = [shard.address for shard in site.client.status().shards]
    relays = bench.worker("benchmarks.contenders.delayed_link:DelayedLinks", shards, _DELAY_SECONDS)
    addresses, kind = relays.call("addresses"), f"{_MODULES}:DistantModel"
    workers = {
        name: site.trainer(GRPC, workload, addresses, ahead, kind=kind)
        for name, ahead in (("step", False), ("step with prefetch", True))
    }
    steps = bench.alternate({name: training(worker, workload.batch) for name, worker in workers.items()})
    waits = Timings({name.replace("step", "wait"): worker.call("waits") for name, worker in workers.items()})
    yield from steps.times()
    yield from waits.times()
    whole = waits.medians("wait")
    hidden = [1 - left / wait for left, wait in zip(waits.medians("wait with prefetch"), whole, strict=True)]
    yield median_of("lookup's wait that prefetch hides", [100 * share for share in hidden], "%", at_least(80))
    # Less than that where the lookup's own work takes cores from the dense step.
    rounds = zip(steps.medians("step"), steps.medians("step with prefetch"), whole, strict=True)
    saved = [100 * (plain - ahead) / wait for plain, ahead, wait in rounds]
    yield median_of("time saved per step / the wait", saved, "%")


CASES = [overhead, collection_overhead, prefetch]
