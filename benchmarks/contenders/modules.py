"""embedps, through its PyTorch modules."""

import time
from typing import Any

import torch
from torch import Tensor, nn

import embedps
from benchmarks.contenders.ours import Embedps
from benchmarks.contenders.variants import FeatureGroup
from benchmarks.harness.workload import Ids, Workload
from embedps.torch import Embedding, EmbeddingBag, EmbeddingCollection, SparseOptimizer


class Module(Embedps):
    """The reference step as a forward pass, a backward pass and an optimizer's step."""

    def __init__(
        self, connection: dict[str, Any], table: str, workload: Workload, pooling: str | None = None
    ) -> None:
        super().__init__(connection, table, workload, pooling)
        self._module = EmbeddingBag(self._table, pooling) if pooling else Embedding(self._table)
        self._optimizer = SparseOptimizer(self._module)
        self._gradient = torch.from_numpy(self._gradients)

    def prepare(self, batch: Ids) -> Tensor:
        return torch.from_numpy(batch)

    def step(self, batch: Any) -> None:
        self._module(batch).backward(self._gradient)
        self._optimizer.step()
        self._optimizer.zero_grad()


class Collection(FeatureGroup):
    def __init__(self, connection: dict[str, Any], tables: list[str], workload: Workload) -> None:
        super().__init__(connection, tables, workload)
        self._module = EmbeddingCollection(self._features)
        self._optimizer = SparseOptimizer(self._module)

    def prepare(self, batch: Any) -> dict[str, Tensor]:
        return {name: torch.from_numpy(column) for name, column in super().prepare(batch).items()}

    def step(self, batch: dict[str, Any]) -> None:
        torch.autograd.backward(list(self._module(batch).values()), list(self._gradients.values()))
        self._optimizer.step()
        self._optimizer.zero_grad()


class DistantModel:
    """A click model whose shards are reached through `relays`. Its dense part computes on one core."""

    def __init__(
        self,
        connection: dict[str, Any],
        table: str,
        workload: Workload,
        relays: list[str],
        prefetch: bool,
        staleness: int,
    ) -> None:
        torch.set_num_threads(1)
        self._client = embedps.connect(**connection)
        for link, relay in zip(self._client._connection.links, relays, strict=True):
            link.move_to(relay)
        self._embedding = Embedding(self._client.table(table))
        width = workload.features * workload.dim
        self._layers = nn.Sequential(nn.Flatten(), nn.Linear(width, 512), nn.ReLU(), nn.Linear(512, 1))
        self._dense = torch.optim.SGD(self._layers.parameters(), 0.01)
        self._sparse = SparseOptimizer(self._embedding, staleness=staleness)
        self._prefetch = prefetch
        self._next: Any = None
        self._waits: list[list[float]] = []

    def load(self, batches: list[Ids]) -> None:
        self._batches = [torch.from_numpy(batch) for batch in batches]

    def run(self) -> list[float]:
        """A step is handed the batch of the step after it, so that every one does a whole step's work."""
        seconds, waits = [], []
        for batch in self._batches:
            start = time.perf_counter()
            embeddings = self._embedding(batch if self._next is None else self._next)
            self._next = self._embedding.prefetch(batch) if self._prefetch else batch
            wait = time.perf_counter() - start
            self._layers(embeddings).square().mean().backward()
            self._dense.step()
            self._dense.zero_grad()
            pushing = time.perf_counter()
            self._sparse.step()
            seconds.append(time.perf_counter() - start)
            waits.append(wait + time.perf_counter() - pushing)
        self._waits.append(waits)
        return seconds

    def waits(self) -> list[list[float]]:
        """For each run but the warm-up, the seconds that each step spent in the module and its optimizer."""
        return self._waits[1:]

    def close(self) -> None:
        self._client.close()
