"""FBGEMM's table with its fused optimizer in the trainer, on ids that are already row numbers."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.workload import EPSILON, LEARNING_RATE, Floats, Ids, Workload


class Fbgemm(Trainer):
    """One bag per id, or with `pooled` one per sample."""

    def __init__(self, workload: Workload, pooled: bool = False) -> None:
        self._table = SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.capacity, workload.dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
            optimizer=EmbOptimType.EXACT_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPSILON,
            # On a CPU, bags of one are several times faster than PoolingMode.NONE.
            pooling_mode=PoolingMode.SUM,
            bounds_check_mode=BoundsCheckMode.NONE,
            stochastic_rounding=False,
        )
        self._table.split_embedding_weights()[0].zero_()
        gradients = torch.from_numpy(workload.gradients())
        self._gradients = gradients[:, 0].contiguous() if pooled else gradients.flatten(0, 1)
        ids = workload.samples * workload.features
        self._offsets = torch.arange(0, ids + 1, workload.features if pooled else 1)

    def step(self, batch: Ids) -> None:
        self._table(torch.from_numpy(batch).flatten(), self._offsets).backward(self._gradients)

    def movement(self, rows: Ids) -> Floats:
        return self._table(torch.from_numpy(rows), torch.arange(len(rows) + 1)).detach().numpy()
