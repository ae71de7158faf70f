"""embedps, through its public client."""

from typing import Any

import embedps
from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.workload import Floats, Ids, Workload


class Embedps(Trainer):
    """Trains a table that exists. `connection` holds the arguments of `embedps.connect`."""

    def __init__(
        self, connection: dict[str, Any], table: str, workload: Workload, pooling: Any = None
    ) -> None:
        self._client = embedps.connect(**connection)
        self._table = self._client.table(table)
        in_use = {shard.transport for shard in self._client.status().shards}
        if in_use != {connection["transport"].replace("auto", "shared memory")}:
            raise RuntimeError(f"the client fell back to {in_use}")
        self._pooling = pooling
        gradients = workload.gradients()
        self._gradients = gradients[:, 0].copy() if pooling else gradients

    def step(self, batch: Ids) -> Any:
        lookup = self._table.lookup(batch, pooling=self._pooling)
        self._table.push_gradient(lookup, self._gradients[: len(batch)])
        return lookup

    def movement(self, ids: Ids) -> Floats:
        """Peers start from zeros. Ours start from the default initializer, which a twin table repeats."""
        spec = self._table.spec
        twin = self._client.create_table(f"{spec.name}-twin", spec.value_shape, spec.capacity, seed=spec.seed)
        moved = self._table.get(ids, insert=False) - twin.get(ids)
        self._client.drop_table(twin.name)
        return moved

    def close(self) -> None:
        self._client.close()
