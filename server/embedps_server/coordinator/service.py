"""The coordinator that is in charge: its workers, and the Coordinator service. It does not listen."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from prometheus_client.core import Metric

from embedps._core.errors import AlreadyExists, Error, InvalidArgument, NotFound, Unavailable
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.control_pb2 import DigestReply, DigestRequest
from embedps.v1.table_pb2 import TableInfo
from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.config import FIRST_EPOCH, CoordinatorConfig, ShardAddress
from embedps_server.coordinator.changes import Changes
from embedps_server.coordinator.edit import by_name
from embedps_server.coordinator.failover import Failover
from embedps_server.coordinator.grpc_shards import GrpcShards
from embedps_server.coordinator.ledger import CatalogStore, Ledger
from embedps_server.coordinator.operations import Operations
from embedps_server.coordinator.rebuild import rebuilt_catalog
from embedps_server.coordinator.replica_reports import IN_STEP, describe_shard, replica_metrics
from embedps_server.coordinator.transactions import Transactions
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Unanswered
from embedps_server.rpc.metrics import gauge
from embedps_server.store.state import check_same_cluster

_DIGEST_SECONDS = 1.0


@dataclass
class Surroundings:
    """What a coordinator's process knows, whether or not it is in charge."""

    addresses: Sequence[ShardAddress]
    standbys: Sequence[str] = field(default_factory=list)
    # Why etcd does not serve.
    catalog_problem: str = ""


class Coordinator:
    def __init__(
        self, config: CoordinatorConfig, store: CatalogStore, surroundings: Surroundings, machine: Machine
    ) -> None:
        self._config, self._surroundings = config, surroundings
        self.ledger = ledger = Ledger(config, store)
        self.shards = shards = GrpcShards(surroundings.addresses, config.security, machine, config.replicas)
        shards.tenure = lambda: ledger.catalog.tenure if ledger.catalog else 0
        self._failover: Failover | None = None
        if config.replicas > 1:
            self._failover = Failover(
                config, ledger, shards, lambda: not surroundings.catalog_problem, machine
            )
            shards.serving = self._failover.serving
        self._transactions = transactions = Transactions(config, ledger, shards, machine)
        self._manifests = Manifests(location_of(config.checkpoint_dir, config.folder, machine.disk))
        self._changes = changes = Changes(transactions, shards, self._manifests, machine)
        self._operations = Operations(transactions, shards, machine)
        if self._failover:
            self._failover.start()
        self.AlterTable = partial(self._advance, changes.alter_table)
        self.DropTable = partial(self._advance, changes.drop_table)
        self.CloneTables = partial(self._advance, changes.clone_tables)
        self.CreateCheckpoint = partial(self._advance, changes.create_checkpoint)
        self.RestoreCheckpoint = partial(self._advance, changes.restore_checkpoint)
        self.DeleteCheckpoint = partial(self._advance, changes.delete_checkpoint)

    def stop(self) -> None:
        if self._failover:
            self._failover.stop()
        self.shards.interrupt()
        self._operations.stop()
        self.shards.close()

    def _advance(self, change: Any, request: Any, _context: Any) -> messages.Operation:
        return self._operations.advance(change, request)

    def CreateTable(self, request: messages.CreateTableRequest, _context: Any) -> messages.Operation:
        self._check_not_cut_off()
        # Every rank of a job asks for its tables, and need not wait behind a checkpoint for them.
        return self._operations.advance(self._changes.create_table, request, self._changes.existing)

    def _check_not_cut_off(self) -> None:
        """From etcd and from every replica: then another is probably in charge, and knows better."""
        problem, failover = self._surroundings.catalog_problem, self._failover
        if problem and failover and all(each.is_down for shard in failover.sightings for each in shard):
            raise Unanswered(f"this coordinator reaches no shard, and {problem}")

    def _shard_reports(self) -> list[messages.Cluster.Shard]:
        addresses, count = self.shards.addresses, self._config.shard_count
        if self._failover is None:
            return [messages.Cluster.Shard(**vars(each)) for each in addresses]
        return [
            describe_shard(index, self._failover, addresses[index::count], self._config)
            for index in range(count)
        ]

    def _catalog_problem(self) -> str:
        return self._surroundings.catalog_problem or (self._failover.write_error if self._failover else "")

    def GetCluster(self, _request: Any, _context: Any) -> messages.Cluster:
        self._check_not_cut_off()
        config, shards = self._config, self._shard_reports()
        if not all(shard.address for shard in shards):
            raise Unavailable("the cluster is starting and waits for its nodes")
        others = [each for each in self._surroundings.standbys if each != config.address]
        return messages.Cluster(
            id=self._transactions.catalog.latest.cluster,
            epoch=FIRST_EPOCH,
            shards=shards,
            pid=os.getpid(),
            durability=config.durability,
            coordinators=[config.address, *others] if config.etcd else [],
            catalog_problem=self._catalog_problem(),
        )

    def _tables_for(self, cluster: int) -> Sequence[TableInfo]:
        self._check_not_cut_off()
        latest = self._transactions.catalog.latest
        check_same_cluster(latest.cluster, cluster or latest.cluster)
        return latest.tables

    def ListTables(self, request: messages.ListTablesRequest, _context: Any) -> messages.ListTablesReply:
        return messages.ListTablesReply(tables=self._tables_for(request.cluster))

    def GetTable(self, request: messages.GetTableRequest, _context: Any) -> TableInfo:
        return by_name(self._tables_for(request.cluster), request.name)

    def ListCheckpoints(self, _request: Any, _context: Any) -> messages.ListCheckpointsReply:
        return messages.ListCheckpointsReply(checkpoints=[each.info for each in self._manifests.all()])

    def Verify(self, request: DigestRequest, _context: Any) -> messages.VerifyReply:
        self._tables_for(request.cluster)
        count = self._config.shard_count
        if not self._transactions.catalog.latest.revision:
            return messages.VerifyReply()
        answers = self.shards.ask_all("Digest", [request] * len(self._config.shards), _DIGEST_SECONDS)
        digests = [DigestReply(problem=str(each)) if isinstance(each, Error) else each for each in answers]
        return messages.VerifyReply(
            shards=[messages.VerifyReply.Shard(replicas=digests[index::count]) for index in range(count)]
        )

    def PromoteReplica(
        self, request: messages.PromoteReplicaRequest, _context: Any
    ) -> messages.PromoteReplicaReply:
        if self._failover is None:
            raise NotFound("each shard has a single replica, so there is none to promote")
        return self._failover.promote(request)

    def RebuildCatalog(self, _request: Any, _context: Any) -> messages.ListTablesReply:
        self.ledger.settle()
        if self.ledger.catalog is not None:
            raise AlreadyExists(f"{self.ledger.store.name} has a catalog; only a lost one is rebuilt")
        catalog = rebuilt_catalog(self._config, self.shards)
        if (shards := catalog.latest.shards) != self._config.shard_count:
            raise InvalidArgument(f"the folders are of a cluster of {shards} shards")
        tables = self.ledger.found(catalog).latest.tables
        logging.getLogger("embedps").warning("rebuilt the catalog from the shards: %d tables", len(tables))
        return messages.ListTablesReply(tables=tables)

    def all_in_step(self) -> bool:
        return self.ledger.catalog is not None and all(
            not shard.problem and all(each.role in IN_STEP for each in shard.replicas)
            for shard in self._shard_reports()
        )

    def can_do_without(self, seat: int) -> bool:
        if self._failover is None:
            return False
        replica, shard = divmod(seat, self._config.shard_count)
        is_served = any(each.role == "primary" for each in self._shard_reports()[shard].replicas)
        return is_served and all(member.replica != replica for member in self._failover.group(shard).in_step)

    def life_in_step(self, seat: int) -> int | None:
        replica, shard = divmod(seat, self._config.shard_count)
        if self._failover is None or not (group := self._failover.group(shard)).term:
            return None
        return next((member.life for member in group.in_step if member.replica == replica), 0)

    def metrics(self) -> Iterator[Metric]:
        shards = self._shard_reports()
        if self._failover is None:
            up = sum(status is not None for status in self.shards.statuses())
        else:
            up = sum(any(each.role == "primary" for each in shard.replicas) for shard in shards)
            yield from replica_metrics(shards, self._failover)
        yield gauge("shards", "Shards in the cluster.", len(shards))
        yield gauge("shards_up", "Shards that answer.", up)
        yield gauge("replicas", "Replicas that each shard should have.", self._config.replicas)
        yield gauge("catalog_failing", "1 if the catalog cannot be changed.", bool(self._catalog_problem()))
