"""Catalog changes: shards stage, one catalog write commits, shards follow."""

import contextlib
import secrets
import threading
from collections.abc import Iterable

from embedps._errors import CapacityExceeded, DataLoss, Error, NotFound, Unavailable
from embedps._limits import MAX_TABLES
from embedps.v1.control_pb2 import Change
from embedps.v1.coordinator_pb2 import Attempt, Operation
from embedps.v1.storage_pb2 import Catalog
from embedps.v1.table_pb2 import TableInfo, TableSpec
from embedps_server.durability.disk import SyncFailed
from embedps_server.durability.journal import halt
from embedps_server.service.catalog import catalog_path, check_folder, write_catalog
from embedps_server.service.config import CoordinatorConfig
from embedps_server.service.shard_group import ShardGroup

# How many finished changes are remembered, to answer their repeats.
_REMEMBERED = 256


def patience_of(attempt: Attempt) -> float:
    return attempt.timeout or 60.0


class Draft:
    """The next catalog, being edited."""

    def __init__(self, catalog: Catalog) -> None:
        latest = catalog.latest
        self.last_incarnation = catalog.last_incarnation
        self.change = Change(
            cluster=latest.cluster,
            shards=latest.shards,
            revision=latest.revision + 1,
            id=secrets.randbits(64),
        )
        self.tables = {info.spec.name: info for info in latest.tables}
        self.changed: list[TableInfo] = []

    def set(self, spec: TableSpec, restored: bool = False) -> TableInfo:
        """Give the table of this name a new spec, or create it."""
        info = TableInfo(spec=spec, revision=self.change.revision)
        if (old := self.tables.get(spec.name)) is not None:
            info.incarnation, info.restores = old.incarnation, old.restores + restored
        elif len(self.tables) >= MAX_TABLES:
            raise CapacityExceeded(f"table {spec.name!r}: a cluster holds at most {MAX_TABLES} tables")
        else:
            info.incarnation = self.last_incarnation = self.last_incarnation + 1
        self.tables[spec.name] = info
        self.changed.append(info)
        return info


def by_name(tables: Iterable[TableInfo], name: str) -> TableInfo:
    for info in tables:
        if info.spec.name == name:
            return info
    raise NotFound(f"no table {name!r:.200}")


def by_incarnation(tables: Iterable[TableInfo], incarnation: int) -> TableInfo:
    for info in tables:
        if info.incarnation == incarnation:
            return info
    raise NotFound(f"no table with incarnation {incarnation}: it was dropped")


class Transactions:
    """Any thread may read `catalog`, which is replaced and never edited. Only one may change it."""

    def __init__(self, config: CoordinatorConfig, shards: ShardGroup) -> None:
        self._config, self._shards = config, shards
        self._catalog = check_folder(config.folder, len(config.shards), config.durability)
        self._founding = threading.Lock()
        # Whether every shard is known to have the latest change and nothing staged.
        self._settled = False

    @property
    def catalog(self) -> Catalog:
        with self._founding:
            if self._catalog is None:
                self._write(self._found())
        assert self._catalog is not None
        return self._catalog

    def _found(self) -> Catalog:
        """A new cluster, once it is sure that the shards do not hold an old one."""
        statuses = self._shards.statuses()
        if any(status is not None and status.cluster for status in statuses):
            raise DataLoss(f"{catalog_path(self._config.folder)} is missing, but the shards hold tables")
        if absent := [index for index, status in enumerate(statuses) if status is None]:
            raise Unavailable(f"the cluster is starting and waits for shards {absent}")
        first = Change(cluster=secrets.randbits(64), shards=len(statuses))
        return Catalog(latest=first, durable=self._config.durability != "none")

    def _write(self, catalog: Catalog) -> None:
        try:
            write_catalog(self._config.folder, catalog)
        except SyncFailed as error:
            # The new catalog may or may not be in place; only reading it again can tell.
            halt(f"{catalog_path(self._config.folder)}: {error.strerror}")
        self._catalog = catalog

    def settle(self, patience: float) -> None:
        """Finish the latest change on every shard, and abort any that was staged after it."""
        if not self._settled:
            self._shards.call("Commit", self.catalog.latest, patience)
            self._settled = True

    def doubt(self) -> None:
        """Have `settle` ask again: a shard whose machine lost power may be back without the last change."""
        self._settled = False

    def finished(self, attempt: Attempt) -> Operation | None:
        return next((each.result for each in self.catalog.finished if each.id == attempt.id), None)

    def commit(self, draft: Draft, attempt: Attempt, result: Operation) -> Operation:
        patience, change = patience_of(attempt), draft.change
        self.settle(patience)
        change.tables.extend(draft.tables[name] for name in sorted(draft.tables))
        change.before.extend(self.catalog.latest.tables)
        self._settled = False
        try:
            work = self._shards.call("Stage", change, patience)
        except Unavailable:
            raise
        except Error:
            # Let shards drop what they staged before the client hears of the failure.
            with contextlib.suppress(Unavailable):
                self.settle(patience)
            raise
        change.ClearField("before")
        result.tables.extend(draft.changed)
        result.rows, result.dropped = work.rows, work.dropped
        self.record(attempt, result, latest=change, last_incarnation=draft.last_incarnation)
        self.settle(patience)
        return result

    def record(self, attempt: Attempt, result: Operation, **changed: object) -> None:
        """Write the catalog with these fields changed, and with the answer to `attempt`."""
        old = self.catalog
        fields: dict[str, object] = {
            "latest": old.latest,
            "last_incarnation": old.last_incarnation,
            **changed,
        }
        finished = [*old.finished[1 - _REMEMBERED :], Catalog.Finished(id=attempt.id, result=result)]
        self._write(Catalog(durable=old.durable, finished=finished, **fields))  # type: ignore[arg-type]
