"""The coordinator, serving."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from prometheus_client.core import Metric

from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.table_pb2 import TableInfo
from embedps_server.durability import disk
from embedps_server.durability.locations import location_of
from embedps_server.durability.manifests import Manifests
from embedps_server.service.changes import Changes
from embedps_server.service.config import CoordinatorConfig
from embedps_server.service.hosting import Host, Service
from embedps_server.service.metrics import gauge, serve_metrics
from embedps_server.service.operations import Operations
from embedps_server.service.shard_group import ShardGroup
from embedps_server.service.transactions import Transactions, by_name
from embedps_server.store.state import EPOCH


class _CoordinatorService:
    def __init__(
        self,
        config: CoordinatorConfig,
        transactions: Transactions,
        shards: ShardGroup,
        operations: Operations,
    ) -> None:
        self._config, self._transactions, self._operations = config, transactions, operations
        self._manifests = Manifests(location_of(config.checkpoint_dir, config.folder))
        self._changes = changes = Changes(transactions, shards, self._manifests)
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
        self._operations.check(request.attempt)
        if self._transactions.finished(request.attempt) is None and (
            answer := self._changes.existing(request)
        ):
            answer.done = True
            return answer
        return self._operations.advance(self._changes.create_table, request)

    def GetCluster(self, _request: Any, _context: Any) -> messages.Cluster:
        cluster = messages.Cluster(
            id=self._transactions.catalog.latest.cluster,
            epoch=EPOCH,
            pid=os.getpid(),
            durability=self._config.durability,
        )
        for shard in self._config.shards:
            cluster.shards.add(address=shard.address, loopback_address=shard.loopback_address)
        return cluster

    def ListTables(self, _request: Any, _context: Any) -> messages.ListTablesReply:
        return messages.ListTablesReply(tables=self._transactions.catalog.latest.tables)

    def GetTable(self, request: messages.GetTableRequest, _context: Any) -> TableInfo:
        return by_name(self._transactions.catalog.latest.tables, request.name)

    def ListCheckpoints(self, _request: Any, _context: Any) -> messages.ListCheckpointsReply:
        return messages.ListCheckpointsReply(checkpoints=[each.info for each in self._manifests.all()])


class CoordinatorServer:
    """Serves the catalog in its folder until `stop`."""

    def __init__(self, config: CoordinatorConfig, extra_services: Sequence[Service] = ()) -> None:
        with ExitStack() as stack:
            stack.callback(os.close, disk.lock_folder(config.folder))
            self._shards = ShardGroup(config.shards, config.security)
            stack.callback(self._shards.close)
            transactions = Transactions(config, self._shards)
            operations = Operations(transactions, self._shards)
            stack.callback(operations.stop)
            stack.callback(serve_metrics(config.listener, self._metrics))
            service = _CoordinatorService(config, transactions, self._shards, operations)
            host = Host(config.listener, config.security)
            host.start([(messages.DESCRIPTOR.services_by_name["Coordinator"], service), *extra_services])
            stack.callback(host.stop)
            self._running = stack.pop_all()

    def _metrics(self) -> Iterator[Metric]:
        statuses = self._shards.statuses()
        yield gauge("shards", "Shards in the cluster.", len(statuses))
        yield gauge("shards_up", "Shards that answer.", sum(status is not None for status in statuses))

    def stop(self) -> None:
        self._running.close()
