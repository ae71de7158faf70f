"""embedps trainers whose step is not quite the reference step."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

import embedps
from benchmarks.contenders.ours import Embedps
from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.workload import Ids, Workload


class LookupOnly(Embedps):
    def step(self, batch: Any) -> None:
        self._table.lookup(batch, pooling=self._pooling)


class ListLookup(LookupOnly):
    """Looks each row of the batch up as a list of a ragged record."""

    def prepare(self, batch: Ids) -> Any:
        return embedps.schema.id_list(batch.ravel(), np.full(len(batch), batch.shape[1], np.int32))


class EvictionRecorder(Embedps):
    def __init__(self, connection: dict[str, Any], table: str, workload: Workload) -> None:
        super().__init__(connection, table, workload)
        self._evicted: list[Ids] = []

    def step(self, batch: Ids) -> None:
        self._evicted.append(super().step(batch).evicted)

    def take_evicted(self) -> Ids:
        evicted, self._evicted = self._evicted, []
        return np.concatenate(evicted) if evicted else np.empty(0, np.int64)


class FeatureGroup(Trainer):
    """Each column of the batch is a feature, of the table with that position in `tables`."""

    def __init__(self, connection: dict[str, Any], tables: list[str], workload: Workload) -> None:
        self._client = embedps.connect(**connection)
        self._names = [f"feature{index}" for index in range(len(tables))]
        self._features = self._client.features(
            {name: embedps.Feature(table) for name, table in zip(self._names, tables, strict=True)}
        )
        self._gradients = self.prepare(workload.gradients())

    def prepare(self, batch: Any) -> dict[str, Any]:
        return {name: batch[:, index].copy() for index, name in enumerate(self._names)}

    def step(self, batch: dict[str, Ids]) -> None:
        self._features.push_gradient(self._features.lookup(batch), self._gradients)

    def close(self) -> None:
        self._client.close()


class EmptyCall(Trainer):
    """The standard health check, to all shards at once: from futures, or from threads."""

    def __init__(self, addresses: list[str], threads: bool) -> None:
        channels = [grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) for address in addresses]
        self._checks = [health_pb2_grpc.HealthStub(channel).Check for channel in channels]
        self._request = health_pb2.HealthCheckRequest()
        self._pool = ThreadPoolExecutor(len(addresses)) if threads else None

    def step(self, batch: object) -> None:
        if self._pool is None:
            pending = [check.future(self._request) for check in self._checks]
        else:
            # The calling thread would only wait, so it takes one of the shards itself.
            pending = [self._pool.submit(check, self._request) for check in self._checks[1:]]
            self._checks[0](self._request)
        for call in pending:
            call.result()


class ExportReader:
    def __init__(self, connection: dict[str, Any], table: str) -> None:
        self._client = embedps.connect(**connection)
        self._table = self._client.table(table)

    def stream(self) -> int:
        """Reads a full export and keeps none of it. Returns the bytes of its ids and values."""
        return sum(chunk.ids.nbytes + chunk.values.nbytes for chunk in self._table.export_chunks())

    def close(self) -> None:
        self._client.close()
