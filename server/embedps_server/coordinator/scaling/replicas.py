"""Another number of replicas: the catalog asks for it, and `reshaping.reshape` does the rest."""

from embedps._core.errors import Unavailable
from embedps.v1.coordinator_pb2 import Operation
from embedps.v1.storage_pb2 import Catalog
from embedps_server.coordinator.scaling.task import Task, finish, names_of
from embedps_server.lineup import present_formation

_LOOK_SECONDS = 0.1


class ReplicaCountChange(Task):
    def step(self) -> float:
        catalog, shards, after = self._transactions.catalog, self._sets.present, self._after.replicas
        before = catalog.scaling.before.replicas
        if self._sizes is None and after > before:
            self._check_room(shards, range(before * shards.count, after * shards.count))
        if present_formation(catalog).replicas != after:
            self._edit(self._ask_for_it)
            self.progress += 1
        # Those that stay take over from those that go.
        lagging = self._lagging(shards, before if after > before else 0)
        if self._sizes is not None:
            self._count(self._sizes, lagging, after - before)
        else:
            self.status.phase = "switching"
        if lagging:
            raise Unavailable(f"not in step yet: {names_of(lagging)}")
        if shards.has_its_shape():
            self._edit(lambda catalog: finish(catalog, Operation()))
        return _LOOK_SECONDS

    def _ask_for_it(self, catalog: Catalog) -> None:
        catalog.replicas = self._after.replicas

    def _count(self, sizes: list[int], lagging: dict[tuple[int, int], int], added: int) -> None:
        left = sum(max(sizes[shard] - received, 0) for (shard, _), received in lagging.items())
        self.status.copied = int(self.status.rows * (1 - left / max(added * sum(sizes), 1)))
