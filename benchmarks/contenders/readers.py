"""Contenders that only read, in their own process."""

from typing import Any

import numpy as np
import torch

from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.workload import Workload, numbered_ids
from embedps import Rows
from embedps.torch._local_rows import BufferedRows


def _values(workload: Workload) -> Any:
    return np.random.default_rng(0).random((workload.capacity, workload.dim), np.float32)


class Plain(Trainer):
    """All cores, and the same memory as ours."""

    def __init__(self, workload: Workload) -> None:
        self._module: Any = torch.nn.Embedding.from_pretrained(torch.from_numpy(_values(workload)))

    def prepare(self, batch: Any) -> Any:
        return torch.from_numpy(batch)

    def step(self, batch: Any) -> object:
        return self._module(batch)


class Local(Trainer):
    def __init__(self, workload: Workload, dtype: str) -> None:
        rows = Rows(numbered_ids(0, workload.capacity), _values(workload))
        self.rows = Rows._of(rows._map.as_dtype(dtype))

    def step(self, batch: Any) -> object:
        return self.rows.lookup(batch).embeddings


class Frozen(Plain):
    """What holds the rows in a frozen model."""

    def __init__(self, workload: Workload) -> None:
        self._module = BufferedRows(Local(workload, "float32").rows)

    def prepare(self, batch: Any) -> Any:
        return torch.from_numpy(batch).flatten()
