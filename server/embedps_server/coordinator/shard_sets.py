"""The shards of each epoch that the catalog names: the present ones and, during a scaling, their heirs."""

import threading
from collections.abc import Callable
from typing import Any

from embedps.v1.control_pb2 import Work
from embedps.v1.coordinator_pb2 import Cluster
from embedps.v1.shard_pb2 import ShardStatus
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import CoordinatorConfig, ShardAddress
from embedps_server.coordinator.epochs import Addresses, formations, wanted_shape
from embedps_server.coordinator.failover import Failover
from embedps_server.coordinator.grpc_shards import GrpcShards
from embedps_server.coordinator.ledger import Ledger
from embedps_server.coordinator.replica_reports import IN_STEP, describe_shard
from embedps_server.coordinator.shards import Method
from embedps_server.coordinator.watchers import Watchers
from embedps_server.lineup import Formation, present_formation
from embedps_server.machine.machine import Machine
from embedps_server.replication.reshaping import shape_of


class ShardSet:
    def __init__(
        self,
        formation: Formation,
        config: CoordinatorConfig,
        ledger: Ledger,
        addresses: Addresses,
        can_write: Callable[[], bool],
        machine: Machine,
    ) -> None:
        self.epoch, self.count = formation.epoch, formation.shards
        self._config, self._ledger, self._addresses = config, ledger, addresses
        self.calls = GrpcShards(self.count, lambda seat: self.address(seat).address, config.security, machine)
        self.watchers = Watchers(formation, config.min_replicas, ledger, addresses, self.calls, machine)
        self.failover = Failover(ledger, self.watchers, can_write, machine)
        self.calls.tenure = lambda: ledger.catalog.tenure if ledger.catalog else 0
        self.calls.serving, self.calls.seats = self.failover.serving, self.watchers.seats

    def address(self, seat: int) -> ShardAddress:
        return self._addresses.of(self._ledger.catalog, self.epoch, self.count, seat)

    def reports(self) -> list[Cluster.Shard]:
        if not self.watchers.has_terms:
            return [Cluster.Shard(**vars(self.address(shard))) for shard in range(self.count)]
        views = map(self.watchers.view, range(self.count))
        return [describe_shard(view, self._config.min_replicas) for view in views]

    def has_its_shape(self) -> bool:
        """Whether no shard has yet to gain or lose a replica."""
        catalog = self._ledger.catalog
        return catalog is not None and all(
            shape_of(self.watchers.view(shard).group) == wanted_shape(catalog, self.epoch, shard)
            for shard in range(self.count * self.watchers.has_terms)
        )

    def all_in_step(self) -> bool:
        return self.has_its_shape() and all(
            not shard.problem and all(each.role in IN_STEP for each in shard.replicas)
            for shard in self.reports()
        )

    def stop(self) -> None:
        self.watchers.stop()
        self.calls.interrupt()
        self.calls.close()


class ShardSets:
    """As `Shards`, it stands for the present ones."""

    def __init__(
        self,
        config: CoordinatorConfig,
        ledger: Ledger,
        addresses: Addresses,
        can_write: Callable[[], bool],
        machine: Machine,
    ) -> None:
        self._new_set = lambda formation: ShardSet(formation, config, ledger, addresses, can_write, machine)
        self._ledger, self._at_start = ledger, Formation(config.epoch, config.shard_count, config.replicas)
        # Guards the three below.
        self._lock = threading.RLock()
        self._sets: dict[int, ShardSet] = {}
        self._earlier_progress, self._is_interrupted = 0, False

    def start(self) -> None:
        self._ledger.listen(self._follow)

    def _follow(self, catalog: Catalog) -> None:
        with self._lock:
            named = {each.epoch: self.of(each) for each in formations(catalog)}
            for epoch in self._sets.keys() - named.keys():
                self._earlier_progress += self._sets[epoch].calls.progress
                self._sets.pop(epoch).stop()
            for each in named.values():
                each.watchers.follow()

    def of(self, formation: Formation) -> ShardSet:
        with self._lock:
            if formation.epoch not in self._sets:
                self._sets[formation.epoch] = self._new_set(formation)
                if self._is_interrupted:
                    self._sets[formation.epoch].stop()
            return self._sets[formation.epoch]

    def _all(self) -> list[ShardSet]:
        with self._lock:
            return list(self._sets.values())

    @property
    def formation(self) -> Formation:
        catalog = self._ledger.catalog
        return self._at_start if catalog is None else present_formation(catalog)

    @property
    def present(self) -> ShardSet:
        return self.of(self.formation)

    @property
    def progress(self) -> int:
        return self._earlier_progress + sum(each.calls.progress for each in self._all())

    def statuses(self) -> list[ShardStatus | None]:
        return self.present.calls.statuses()

    def call(self, method: Method, request: Any, patience: float) -> Work:
        return self.present.calls.call(method, request, patience)

    def notice_moves(self) -> None:
        for each in self._all():
            each.calls.notice_moves()

    def interrupt(self) -> None:
        self._is_interrupted = True
        for each in self._all():
            each.watchers.stop()
            each.calls.interrupt()

    def close(self) -> None:
        for each in self._all():
            each.stop()
