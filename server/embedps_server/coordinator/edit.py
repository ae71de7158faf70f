"""The next catalog, while a change is being put together."""

from collections.abc import Iterable

from embedps._core.errors import CapacityExceeded, NotFound
from embedps._core.limits import MAX_TABLES
from embedps.v1.control_pb2 import Change
from embedps.v1.storage_pb2 import Catalog
from embedps.v1.table_pb2 import TableInfo, TableSpec


class CatalogEdit:
    def __init__(self, catalog: Catalog, change_id: int) -> None:
        latest = catalog.latest
        self.last_incarnation = catalog.last_incarnation
        # Its `tables` are filled in at the end, from those below.
        self.change = Change(
            cluster=latest.cluster,
            shards=latest.shards,
            epoch=latest.epoch,
            revision=latest.revision + 1,
            id=change_id,
        )
        self.tables = {info.spec.name: info for info in latest.tables}
        self.changed: list[TableInfo] = []
        self._before = latest.tables

    @property
    def frees_rows(self) -> bool:
        """Whether it drops a table, or lowers the most rows that one may have."""

        def most_rows(info: TableInfo | None) -> int:
            return 0 if info is None else info.spec.capacity or info.spec.index_num

        lowers = (most_rows(self.tables.get(old.spec.name)) < most_rows(old) for old in self._before)
        return not self.change.HasField("restore") and any(lowers)

    def set(self, spec: TableSpec, restored: bool = False) -> TableInfo:
        """Give the table of this name a new spec, or create it."""
        info = TableInfo(spec=spec, revision=self.change.revision)
        if (old := self.tables.get(spec.name)) is not None:
            info.incarnation, info.restores = old.incarnation, old.restores + restored
            info.imported = "" if restored else old.imported
        elif len(self.tables) >= MAX_TABLES:
            raise CapacityExceeded(f"table {spec.name!r}: a cluster holds at most {MAX_TABLES} tables")
        else:
            info.incarnation = self.last_incarnation = self.last_incarnation + 1
            info.restores = int(restored)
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
