"""The coordinator, serving."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from prometheus_client.core import Metric

from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.table_pb2 import TableInfo
from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.config import EPOCH, CoordinatorConfig, ShardAddress
from embedps_server.coordinator.changes import Changes
from embedps_server.coordinator.edit import by_name
from embedps_server.coordinator.grpc_shards import GrpcShards
from embedps_server.coordinator.operations import Operations
from embedps_server.coordinator.transactions import Transactions
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Host, Service
from embedps_server.rpc.metrics import gauge, serve_metrics
from embedps_server.store.state import check_same_cluster


class _CoordinatorService:
    def __init__(
        self,
        config: CoordinatorConfig,
        transactions: Transactions,
        shards: GrpcShards,
        operations: Operations,
        machine: Machine,
    ) -> None:
        self._config, self._transactions, self._operations = config, transactions, operations
        self._shards = shards
        self._manifests = Manifests(location_of(config.checkpoint_dir, config.folder, machine.disk))
        self._changes = changes = Changes(transactions, shards, self._manifests, machine)
        self.AlterTable = partial(self._advance, changes.alter_table)
        self.DropTable = partial(self._advance, changes.drop_table)
        self.CloneTables = partial(self._advance, changes.clone_tables)
        self.CreateCheckpoint = partial(self._advance, changes.create_checkpoint)
        self.RestoreCheckpoint = partial(self._advance, changes.restore_checkpoint)
        self.DeleteCheckpoint = partial(self._advance, changes.delete_checkpoint)

    def _advance(self, change: Any, request: Any, _context: Any) -> messages.Operation:
        return self._operations.advance(change, request)

    def CreateTable(self, request: messages.CreateTableRequest, _context: Any) -> messages.Operation:
        # Every rank of a job asks for its tables, and need not wait behind a checkpoint for them.
        return self._operations.advance(self._changes.create_table, request, self._changes.existing)

    def GetCluster(self, _request: Any, _context: Any) -> messages.Cluster:
        cluster = messages.Cluster(
            id=self._transactions.catalog.latest.cluster,
            epoch=EPOCH,
            pid=os.getpid(),
            durability=self._config.durability,
        )
        for shard in self._shards.addresses:
            cluster.shards.add(address=shard.address, loopback_address=shard.loopback_address)
        return cluster

    def _tables_for(self, cluster: int) -> Sequence[TableInfo]:
        latest = self._transactions.catalog.latest
        check_same_cluster(latest.cluster, cluster or latest.cluster)
        return latest.tables

    def ListTables(self, request: messages.ListTablesRequest, _context: Any) -> messages.ListTablesReply:
        return messages.ListTablesReply(tables=self._tables_for(request.cluster))

    def GetTable(self, request: messages.GetTableRequest, _context: Any) -> TableInfo:
        return by_name(self._tables_for(request.cluster), request.name)

    def ListCheckpoints(self, _request: Any, _context: Any) -> messages.ListCheckpointsReply:
        return messages.ListCheckpointsReply(checkpoints=[each.info for each in self._manifests.all()])


class CoordinatorServer:
    """Serves the catalog in its folder until `stop`."""

    def __init__(
        self,
        config: CoordinatorConfig,
        extra_services: Sequence[Service] = (),
        machine: Machine | None = None,
    ) -> None:
        machine = machine or Machine()
        with ExitStack() as stack:
            stack.callback(machine.disk.close, machine.disk.lock_folder(config.folder))
            self._shards = GrpcShards(config.shards, config.security, machine)
            stack.callback(self._shards.close)
            transactions = Transactions(config, self._shards, machine)
            operations = Operations(transactions, self._shards, machine)
            stack.callback(operations.stop)
            stack.callback(self._shards.interrupt)
            stack.callback(serve_metrics(config.listener, self.metrics))
            service = _CoordinatorService(config, transactions, self._shards, operations, machine)
            host = Host(config.listener, config.security)
            host.start([(messages.DESCRIPTOR.services_by_name["Coordinator"], service), *extra_services])
            stack.callback(host.stop)
            self._running = stack.pop_all()

    def metrics(self) -> Iterator[Metric]:
        statuses = self._shards.statuses()
        yield gauge("shards", "Shards in the cluster.", len(statuses))
        yield gauge("shards_up", "Shards that answer.", sum(status is not None for status in statuses))

    def relocate(self, addresses: Sequence[ShardAddress]) -> None:
        self._shards.relocate(addresses)

    def stop(self) -> None:
        self._running.close()
