"""The coordinator that is in charge: its workers, and the Coordinator service. It does not listen."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from prometheus_client.core import Metric

from embedps._core.errors import AlreadyExists, Error, InvalidArgument, Unavailable
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.control_pb2 import DigestReply, DigestRequest
from embedps.v1.storage_pb2 import Catalog
from embedps.v1.table_pb2 import TableInfo
from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.config import CoordinatorConfig, ShardAddress
from embedps_server.coordinator.changes import Changes
from embedps_server.coordinator.edit import by_name
from embedps_server.coordinator.epochs import Addresses
from embedps_server.coordinator.ledger import CatalogStore, Ledger
from embedps_server.coordinator.moves import begin_move
from embedps_server.coordinator.operations import Operations
from embedps_server.coordinator.rebuild import rebuilt_catalog
from embedps_server.coordinator.replica_reports import replica_metrics
from embedps_server.coordinator.scaling.scaler import Scaler
from embedps_server.coordinator.schedule import Scheduler
from embedps_server.coordinator.shard_sets import ShardSets
from embedps_server.coordinator.signpost import OldClients
from embedps_server.coordinator.transactions import Transactions
from embedps_server.coordinator.watchers import View
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Unanswered
from embedps_server.rpc.metrics import gauge
from embedps_server.store.state import check_same_cluster

_DIGEST_SECONDS = 1.0


@dataclass
class Surroundings:
    """What a coordinator's process knows, whether or not it is in charge."""

    addresses: Addresses
    standbys: Sequence[str] = field(default_factory=list)
    # Why etcd does not serve.
    catalog_problem: str = ""


class Coordinator:
    def __init__(
        self, config: CoordinatorConfig, store: CatalogStore, surroundings: Surroundings, machine: Machine
    ) -> None:
        self._config, self._surroundings = config, surroundings
        self.ledger = ledger = Ledger(config, store)
        self.sets = sets = ShardSets(
            config, ledger, surroundings.addresses, lambda: not surroundings.catalog_problem, machine
        )
        self._transactions = transactions = Transactions(config, ledger, sets, machine)
        self.scaler = Scaler(config, transactions, sets, machine)
        self._old_clients = OldClients(config)
        self._manifests = Manifests(location_of(config.checkpoint_dir, config.folder, machine.disk))
        self._changes = changes = Changes(transactions, sets, self._manifests, machine)
        self._operations = Operations(transactions, sets, machine, self.scaler)
        self._scheduler = Scheduler(transactions, self._operations, changes, self._manifests, machine)
        sets.start()
        self.Scale = partial(self._advance, self.scaler.scale)
        self.AlterTable = partial(self._advance, changes.alter_table)
        self.DropTable = partial(self._advance, changes.drop_table)
        self.CloneTables = partial(self._advance, changes.clone_tables)
        self.CreateCheckpoint = partial(self._advance, changes.create_checkpoint)
        self.RestoreCheckpoint = partial(self._advance, changes.restore_checkpoint)
        self.RestoreTableAs = partial(self._advance, changes.restore_table_as)
        self.ScheduleCheckpoints = partial(self._advance, self._scheduler.schedule_checkpoints)
        self.DeleteCheckpoint = partial(self._advance, changes.delete_checkpoint)

    def stop(self) -> None:
        self._scheduler.stop()
        self.scaler.stop()
        self.sets.interrupt()
        self._operations.stop()
        self.sets.close()

    def _advance(self, change: Any, request: Any, _context: Any) -> messages.Operation:
        return self._operations.advance(change, request)

    def CreateTable(self, request: messages.CreateTableRequest, _context: Any) -> messages.Operation:
        self._check_not_cut_off()
        # Every rank of a job asks for its tables, and need not wait behind a checkpoint for them.
        return self._operations.advance(self._changes.create_table, request, self._changes.existing)

    def _check_not_cut_off(self) -> None:
        """From etcd and from every replica: then another is probably in charge, and knows better."""
        problem = self._surroundings.catalog_problem
        if problem and (present := self.sets.present).watchers.has_terms:
            views = map(present.watchers.view, range(present.count))
            if all(each.is_down for view in views for each in view.sightings):
                raise Unanswered(f"this coordinator reaches no shard, and {problem}")

    def _catalog_problem(self) -> str:
        return self._surroundings.catalog_problem or self.sets.present.failover.write_error

    def GetCluster(self, request: messages.GetClusterRequest, context: Any) -> messages.Cluster:
        cluster = self.describe()
        return cluster if request.follows_scaling else self._old_clients.answer(cluster, context)

    def describe(self) -> messages.Cluster:
        self._check_not_cut_off()
        config, formation, scaling = self._config, self.sets.formation, self.scaler.status()
        shards = self.sets.of(formation).reports()
        if self.sets.formation.epoch != formation.epoch:
            return self.describe()
        if not all(shard.address for shard in shards):
            raise Unavailable("the cluster is starting and waits for its nodes")
        others = [each for each in self._surroundings.standbys if each != config.address]
        return messages.Cluster(
            id=self._transactions.catalog.latest.cluster,
            epoch=formation.epoch,
            shards=shards,
            pid=os.getpid(),
            durability=config.durability,
            coordinators=[config.address, *others] if config.etcd else [],
            catalog_problem=self._catalog_problem(),
            scaling=scaling,
            replicas=formation.replicas,
            checkpoint_schedule=self._scheduler.report(),
            min_replicas=config.min_replicas,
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
        if not self._transactions.catalog.latest.revision:
            return messages.VerifyReply()
        present, replicas = self.sets.present, self.sets.formation.replicas
        requests = dict.fromkeys(range(present.count * replicas), request)
        answers = present.calls.ask_all("Digest", requests, _DIGEST_SECONDS).values()
        digests = [DigestReply(problem=str(each)) if isinstance(each, Error) else each for each in answers]
        by_shard = (digests[index :: present.count] for index in range(present.count))
        return messages.VerifyReply(shards=[messages.VerifyReply.Shard(replicas=each) for each in by_shard])

    def PromoteReplica(
        self, request: messages.PromoteReplicaRequest, _context: Any
    ) -> messages.PromoteReplicaReply:
        return self.sets.present.failover.promote(request)

    def CancelScaling(
        self, request: messages.CancelScalingRequest, _context: Any
    ) -> messages.CancelScalingReply:
        self._tables_for(request.cluster)
        self.scaler.cancel(Error("it was cancelled"), request.scaling)
        return messages.CancelScalingReply()

    def RebuildCatalog(
        self, request: messages.RebuildCatalogRequest, _context: Any
    ) -> messages.ListTablesReply:
        self.ledger.settle()
        if self.ledger.catalog is not None:
            raise AlreadyExists(f"{self.ledger.store.name} has a catalog; only a lost one is rebuilt")
        catalog = rebuilt_catalog(self._config, self.sets.present.calls, request.accept_loss)
        if (shards := catalog.latest.shards) != self._config.shard_count:
            raise InvalidArgument(f"the folders are of a cluster of {shards} shards")
        tables = self.ledger.found(catalog).latest.tables
        logging.getLogger("embedps").warning("rebuilt the catalog from the shards: %d tables", len(tables))
        return messages.ListTablesReply(tables=tables)

    def begin_move(self, seat: int, node: str) -> None:
        def begin(catalog: Catalog) -> None:
            begin_move(catalog, seat, node)
            self._surroundings.addresses.arrival = ShardAddress("")

        self.ledger.update(begin)

    def all_in_step(self) -> bool:
        return self.sets.present.all_in_step()

    def _view_of(self, seat: int) -> tuple[View, int]:
        """Its shard, and its number there."""
        present = self.sets.present
        return present.watchers.view(seat % present.count), seat // present.count

    def can_do_without(self, seat: int) -> bool:
        view, replica = self._view_of(seat)
        is_served = view.is_served and view.sightings[view.group.primary.replica].answer is not None
        return is_served and all(member.replica != replica for member in view.group.in_step)

    def life_in_step(self, seat: int) -> int | None:
        view, replica = self._view_of(seat)
        if not view.group.term:
            return None
        return next((member.life for member in view.group.in_step if member.replica == replica), 0)

    def metrics(self) -> Iterator[Metric]:
        present = self.sets.present
        shards = present.reports()
        if not present.watchers.has_terms:
            # Before the first table, an empty folder is no loss.
            has_tables = bool((catalog := self.ledger.catalog) and catalog.latest.tables)
            up = sum(each is not None and not (each.lost and has_tables) for each in present.calls.statuses())
        else:
            up = sum(any(each.role == "primary" for each in shard.replicas) for shard in shards)
            yield from replica_metrics(shards, present.failover.failovers)
        yield from self._scheduler.metrics()
        yield gauge("shards", "Shards in the cluster.", len(shards))
        yield gauge("shards_up", "Shards that answer, and have their folder.", up)
        yield gauge("replicas", "Replicas that each shard should have.", self.sets.formation.replicas)
        yield gauge("scaling", "1 while the cluster is being scaled.", self.scaler.status() is not None)
        yield gauge("catalog_failing", "1 if the catalog cannot be changed.", bool(self._catalog_problem()))
