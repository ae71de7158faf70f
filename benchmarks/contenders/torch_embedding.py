"""`nn.Embedding(sparse=True)` in the trainer, on ids that are already row numbers."""

import torch

from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.workload import EPSILON, LEARNING_RATE, Floats, Ids, Workload


class TorchEmbedding(Trainer):
    def __init__(self, workload: Workload) -> None:
        weights = torch.zeros(workload.capacity, workload.dim)
        self._table = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
        self._optimizer = torch.optim.Adagrad(self._table.parameters(), lr=LEARNING_RATE, eps=EPSILON)
        self._gradients = torch.from_numpy(workload.gradients())

    def step(self, batch: Ids) -> None:
        self._table(torch.from_numpy(batch)).backward(self._gradients)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def movement(self, rows: Ids) -> Floats:
        return self._table(torch.from_numpy(rows)).detach().numpy()
