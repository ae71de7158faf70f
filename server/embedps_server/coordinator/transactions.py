"""Catalog changes: shards stage, one catalog write decides, shards commit."""

import contextlib
import copy

from embedps._core.errors import CapacityExceeded, DataLoss, Error, NotFound, Unavailable
from embedps._wire.grpc_errors import error_with_status
from embedps.v1.control_pb2 import Change
from embedps.v1.coordinator_pb2 import Attempt, Operation
from embedps.v1.storage_pb2 import Catalog, Failure
from embedps_server.config import FIRST_EPOCH, CoordinatorConfig
from embedps_server.coordinator.edit import CatalogEdit
from embedps_server.coordinator.ledger import Ledger
from embedps_server.coordinator.shards import Shards, patience_of
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import unanswered_on_failure

# How many finished changes are remembered, to answer their repeats.
_REMEMBERED = 256
# How often a shard may lose a decided change again, before whoever waits for it is told to come back.
_RESTAGINGS = 3
# A refusal waits no longer for an idle shard to drop what it staged. A later `Commit` does that too.
_ABORT_SECONDS = 2.0
# How often shards are sent the latest change, in case one has come back without it.
RECHECK_SECONDS = 5.0


def add_answer(catalog: Catalog, attempt: Attempt, answer: Operation | Failure) -> None:
    del catalog.finished[: 1 - _REMEMBERED]
    if isinstance(answer, Failure):
        catalog.finished.add(id=attempt.id, failure=answer)
    else:
        catalog.finished.add(id=attempt.id, result=answer)


class Transactions:
    """Any thread may read `catalog`. Only one may change its tables."""

    def __init__(self, config: CoordinatorConfig, ledger: Ledger, shards: Shards, machine: Machine) -> None:
        self._config, self.ledger, self._shards, self._random = config, ledger, shards, machine.random

    @property
    def catalog(self) -> Catalog:
        return self.ledger.catalog or self._found_cluster()

    def _found_cluster(self) -> Catalog:
        """A new cluster, once it is sure that the shards do not hold an old one."""
        config, statuses = self._config, self._shards.statuses()
        if (catalog := self.ledger.catalog) is not None:
            return catalog
        if any(status is not None and status.cluster for status in statuses):
            raise DataLoss(
                f"{self.ledger.store.name} is missing, but the shards hold tables: "
                "put it back, or run psctl catalog rebuild"
            )
        if absent := {seat % config.shard_count for seat, status in enumerate(statuses) if status is None}:
            raise Unavailable(f"the cluster is starting and waits for shards {sorted(absent)}")
        first = Change(cluster=self._random.getrandbits(64), shards=config.shard_count)
        first.epoch = config.epoch if config.epoch > FIRST_EPOCH else 0
        return self.ledger.found(Catalog(latest=first, durable=config.durability != "none"))

    def _write(self, catalog: Catalog, must_store: bool = True) -> None:
        def take_tables(latest: Catalog) -> None:
            """The rest may have changed meanwhile, as by a failover."""
            latest.latest.CopyFrom(catalog.latest)
            latest.last_incarnation = catalog.last_incarnation
            del latest.finished[:]
            latest.finished.extend(catalog.finished)

        self.ledger.update(take_tables, must_store)

    def keep_room(self) -> None:
        """For a folder that had no room for it earlier, or that an older release wrote."""
        catalog = self.catalog
        with contextlib.suppress(OSError, MemoryError, CapacityExceeded):
            self.ledger.reserve(catalog)

    def finished(self, attempt: Attempt) -> Operation | None:
        """The answer to an attempt that took effect. It raises for a scaling that was given up."""
        ended = next((each for each in self.catalog.finished if each.id == attempt.id), None)
        if ended is not None and ended.HasField("failure"):
            raise error_with_status(ended.failure.status, ended.failure.text)
        return None if ended is None else ended.result

    def commit_on_shards(self, patience: float) -> None:
        """Have every shard apply the latest change, and drop any that it staged after it.

        Nothing that a shard said earlier spares this call: it may have lost power, and the change, since.
        It ends every retirement too, so the ledger must not be in doubt.
        """
        catalog = self.catalog
        latest = copy.deepcopy(catalog.latest)
        latest.resumed = catalog.last_retirement
        for _ in range(1 + _RESTAGINGS):
            try:
                self._shards.call("Commit", latest, patience)
                return
            except NotFound:
                decided = copy.deepcopy(latest)
                decided.decided = True
                self._shards.call("Stage", decided, patience)
        raise Unavailable(f"a shard keeps losing revision {latest.revision} of the catalog")

    def edit(self) -> CatalogEdit:
        return CatalogEdit(self.catalog, self._random.getrandbits(64))

    def commit(self, edit: CatalogEdit, attempt: Attempt, result: Operation) -> Operation:
        """After `Unanswered` the change may have taken effect. After any other error, nothing has changed."""
        patience, before = patience_of(attempt), self.catalog.latest.tables
        result.tables.extend(edit.changed)
        catalog = self._with_answer(attempt, result)
        catalog.last_incarnation = edit.last_incarnation
        catalog.latest.CopyFrom(edit.change)
        catalog.latest.tables.extend(edit.tables[name] for name in sorted(edit.tables))
        # Only what gives a full disk room may use up what is kept for that.
        if not edit.frees_rows:
            self.ledger.reserve(catalog)
        self.commit_on_shards(patience)
        staged, answer = copy.deepcopy(catalog.latest), catalog.finished[-1].result
        staged.before.extend(before)
        try:
            work = self._shards.call("Stage", staged, patience)
            answer.rows, answer.dropped = work.rows, work.dropped
            self._write(catalog)
        except Exception as error:
            # Let the shards drop what they staged before the client hears, unless some have kept it waiting.
            if not (isinstance(error, Unavailable) and error.shards):
                with contextlib.suppress(Error, OSError, MemoryError):
                    self.commit_on_shards(min(patience, _ABORT_SECONDS))
            raise
        with unanswered_on_failure("the change is in the catalog, but not yet on every shard"):
            self.commit_on_shards(patience)
            return copy.deepcopy(answer)

    def remember(self, attempt: Attempt, result: Operation) -> None:
        """Keep the answer to what changes no table: in memory, and on the disk if it takes it."""
        self._write(self._with_answer(attempt, result), must_store=False)

    def _with_answer(self, attempt: Attempt, result: Operation) -> Catalog:
        catalog = copy.deepcopy(self.catalog)
        add_answer(catalog, attempt, result)
        return catalog
