"""The PyTorch modules."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import GRPC, SOCKET, TRANSPORTS, Bench, Site
from benchmarks.harness.figures import Figure, at_most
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


def converted(bench: Bench) -> Iterator[Figure]:
    """A DeepFM on 26 converted modules, against the same on `EmbeddingCollection`."""
    site, kind = bench.shared_cluster(), "benchmarks.contenders.click_models:ClickModel"
    for samples in (bench.workload.samples, bench.scaled(256)):
        workload = replace(bench.workload, samples=samples, dim=16)
        names = [f"{name}, {samples:,} samples" for name in ("converted", "collection")]
        workers = {
            name: bench.worker(kind, site.connection(SOCKET), f"bench {name} ", workload, name == names[0])
            for name in names
        }
        contenders = {name: training(worker, workload.batch) for name, worker in workers.items()}
        timings = bench.alternate(contenders, rounds=11, steps=10)
        yield from timings.times()
        yield timings.time_ratio(*names, at_most(1.3))
        before = _calls(site)
        contenders[names[0]](range(10))
        most = max(now - then for now, then in zip(_calls(site), before, strict=True)) / 10
        yield Figure("lookups or pushes per shard and step", most, target=at_most(1), is_check=True)


def _calls(site: Site) -> list[int]:
    return [shard.methods[name].calls for shard in site.client.status().shards for name in ("Lookup", "Push")]


def waits(bench: Bench) -> Iterator[Figure]:
    """A click model on the reference batch, 5 ms each way from its shards, with prefetch and staleness."""
    site, workload = bench.shared_cluster(), bench.workload
    shards = [shard.address for shard in site.client.status().shards]
    relays = bench.worker("benchmarks.contenders.delayed_link:DelayedLinks", shards, _DELAY_SECONDS)
    addresses, kind = relays.call("addresses"), f"{_MODULES}:DistantModel"
    settings = {"plain": (False, 0), "prefetch": (True, 0), "prefetch and staleness": (True, 1)}
    # The relays carry only gRPC.
    workers = {
        name: site.trainer(GRPC, workload, addresses, *each, kind=kind) for name, each in settings.items()
    }
    contenders = {f"step, {name}": training(worker, workload.batch) for name, worker in workers.items()}
    yield from bench.alternate(contenders, steps=10).times()
    waited = Timings({f"wait, {name}": worker.call("waits") for name, worker in workers.items()})
    yield from waited.times()
    yield waited.time_ratio("wait, prefetch and staleness", "wait, plain", at_most(0.2))


CASES = [overhead, collection_overhead, converted, waits]
