"""One click model, on a module per feature and on `EmbeddingCollection`."""

from typing import Any

import torch
from torch import Tensor, nn

import embedps
import embedps.torch as et
from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.workload import LEARNING_RATE, Ids, Workload


class _DeepFM(nn.Module):
    def __init__(self, embeddings: nn.Module, workload: Workload) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.deep = nn.Sequential(
            nn.Flatten(), nn.Linear(workload.features * workload.dim, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(self.embeddings, nn.ModuleList):
            found = [embedding(ids[:, number]) for number, embedding in enumerate(self.embeddings)]
        else:
            found = list(
                self.embeddings({str(number): column for number, column in enumerate(ids.T)}).values()
            )
        rows = torch.stack(found, 1)
        return (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1) + self.deep(rows).squeeze(1)


class ClickModel(Trainer):
    """Each feature has a table. The dense part computes on one core."""

    def __init__(self, connection: dict[str, Any], prefix: str, workload: Workload, converted: bool) -> None:
        torch.set_num_threads(1)
        self._client = client = embedps.connect(**connection)
        with torch.device("meta"):
            embeddings: nn.Module = nn.ModuleList(
                nn.Embedding(1, workload.dim) for _ in range(workload.features)
            )
        options = {
            "optimizer": embedps.optim.Adagrad(LEARNING_RATE),
            "initializer": "uniform",
            "prefix": prefix,
        }
        et.convert(embeddings, client, capacity=workload.capacity // workload.features, **options)
        if not converted:
            features = {name: embedps.Feature(each.table) for name, each in embeddings.named_children()}
            embeddings = et.EmbeddingCollection(client.features(features))
        self._model = model = _DeepFM(embeddings, workload)
        self._optimizer = et.CombinedOptimizer(
            torch.optim.Adam(model.parameters()), et.SparseOptimizer(model)
        )

    def step(self, batch: Ids) -> None:
        self._model(torch.from_numpy(batch)).square().mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def close(self) -> None:
        self._client.close()
