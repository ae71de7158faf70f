"""What a case is given: sizes, clusters, workers and rounds, all cleaned up when it ends."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import embedps
from benchmarks.harness import rounds as _rounds
from benchmarks.harness.figures import Figure
from benchmarks.harness.rounds import Contender, Timings
from benchmarks.harness.totals import Entrant, Totals
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import EPSILON, LEARNING_RATE, Workload, numbered_ids
from embedps_server import LocalCluster

SHARED_MEMORY, SOCKET, GRPC, BFLOAT16 = "shared memory", "socket", "gRPC", "socket bfloat16"
TRANSPORTS = (SHARED_MEMORY, SOCKET, GRPC)
GB = 10**9

_CONNECT_OPTIONS = {
    SHARED_MEMORY: {"transport": "auto"},
    SOCKET: {"transport": "socket"},
    GRPC: {"transport": "grpc"},
    BFLOAT16: {"transport": "socket", "wire_dtype": "bfloat16"},
}
# Several sites can stand for the shared cluster, and a name used twice would give the same table.
_table_numbers = itertools.count()


@dataclass(frozen=True)
class Settings:
    # Multiplies batch and table sizes. Targets are meant for 1.
    scale: float = 1.0
    # Replaces every case's own number of rounds.
    rounds: int | None = None
    # The keys of the peers to run. None is all of them.
    peers: tuple[str, ...] | None = None


class Bench:
    """One case's resources. `shared_cluster` gives the 2-shard cluster that cases take turns on."""

    def __init__(self, settings: Settings, shared_cluster: Callable[[], LocalCluster]) -> None:
        self.settings = settings
        self._shared_cluster = shared_cluster
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def scaled(self, size: float) -> int:
        return max(1, round(size * self.settings.scale))

    @property
    def workload(self) -> Workload:
        """The reference step. Vary it with `dataclasses.replace`."""
        full = Workload()
        return Workload(
            samples=self.scaled(full.samples),
            vocabulary=self.scaled(full.vocabulary),
            capacity=self.scaled(full.capacity),
        )

    def folder(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="embedps-bench-")))

    def worker(self, target: str, *args: Any, **options: Any) -> Worker:
        return self._cleanup.enter_context(Worker(target, *args, **options))

    def shared_cluster(self) -> "Site":
        return self._site(self._shared_cluster())

    def new_cluster(self, **options: Any) -> "Site":
        """A cluster for this case alone, with the arguments of `LocalCluster`."""
        return self._site(self._cleanup.enter_context(LocalCluster(**options)))

    def rounds(self, usual: int = 7) -> int:
        return self.settings.rounds or usual

    def alternate(
        self, contenders: Mapping[str, Contender], *, rounds: int = 7, steps: int = 5, warmup: int = 5
    ) -> Timings:
        return _rounds.alternate(contenders, rounds=self.rounds(rounds), steps=steps, warmup=warmup)

    def totals(self, entrants: Mapping[str, Entrant], first: int = 0) -> Totals:
        """The warm-up is longer than the time between two snapshots, after which journal files are reused."""
        return Totals(entrants, self.rounds(8), max(self.scaled(50), 5), warmup_rounds=3, first=first)

    def apart(self) -> "Bench":
        """For resources that end before the case does."""
        return Bench(self.settings, self._shared_cluster)

    def _site(self, cluster: LocalCluster) -> "Site":
        client = self._cleanup.enter_context(embedps.connect(cluster.address, transport="grpc"))
        site = Site(self, cluster.address, client)
        self._cleanup.callback(site.drop_tables)
        return site


class Site:
    """A cluster, with a client for the untimed work."""

    def __init__(self, bench: Bench, address: str, client: embedps.Client) -> None:
        self.client = client
        self._bench = bench
        self._address = address

    def connection(self, transport: str) -> dict[str, Any]:
        """The arguments of `embedps.connect`, for a worker."""
        return {"address": self._address, **_CONNECT_OPTIONS[transport]}

    def shard_pids(self) -> list[int]:
        shards = self.client.status().shards
        pids = [replica.pid for shard in shards for replica in shard.replicas]
        if None in pids:
            raise RuntimeError(f"a shard does not answer: {shards}")
        return list(filter(None, pids))

    def table(self, workload: Workload, rows: int = 0, **options: Any) -> embedps.Table:
        """A new Adagrad table that holds `numbered_ids(0, rows)`."""
        options.setdefault("optimizer", embedps.optim.Adagrad(lr=LEARNING_RATE, eps=EPSILON))
        table = self.client.create_table(
            f"bench{next(_table_numbers)}", workload.dim, workload.capacity, **options
        )
        self.fill(table, 0, rows)
        return table

    def full_table(self, workload: Workload, **options: Any) -> embedps.Table:
        """A table as it is after long service: its memory is taken, and every new id evicts a row."""
        table, unused = self.table(workload, **options), workload.features * workload.vocabulary
        self.fill(table, unused, unused + round(1.02 * workload.capacity))
        return table

    def fill(self, table: embedps.Table, start: int, stop: int) -> None:
        # Small calls leave no large buffers behind, which would blur figures on memory.
        size = self._bench.scaled(65_536)
        for first in range(start, stop, size):
            table.lookup(numbered_ids(first, min(first + size, stop)))

    def trainer(
        self,
        transport: str,
        workload: Workload,
        *args: Any,
        table: embedps.Table | None = None,
        kind: str = "benchmarks.contenders.ours:Embedps",
    ) -> Worker:
        """A worker that trains `table`, or a new one that is full of other ids."""
        name = (self.full_table(workload) if table is None else table).name
        return self._bench.worker(kind, self.connection(transport), name, workload, *args)

    def entrant(self, transport: str, workload: Workload, pooling: str | None = None) -> Entrant:
        """A trainer that uses the PyTorch modules, on a table that is full of other ids."""
        worker = self.trainer(transport, workload, pooling, kind="benchmarks.contenders.modules:Module")
        return Entrant(worker, workload.batch, self.shard_pids())

    def drop_tables(self) -> None:
        for table in self.client.tables():
            if table.name.startswith("bench"):
                self.client.drop_table(table.name)


# Its name selects it, and the first line of its docstring is its title.
Case = Callable[[Bench], Iterator[Figure]]
