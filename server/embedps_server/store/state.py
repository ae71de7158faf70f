"""Everything that a shard holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from embedps._errors import DataLoss, InvalidArgument, NotFound, SpecChanged, Unavailable
from embedps.v1.control_pb2 import Change
from embedps.v1.shard_pb2 import Call, TableStatus
from embedps_server.store.image import LiveImage, load_rows
from embedps_server.store.sessions import Sessions
from embedps_server.store.table import Table

# The version of the placement. There is only one until shards can be added to a running cluster.
EPOCH = 1


@dataclass
class ShardState:
    cluster: int
    index: int
    shards: int
    # The last catalog change applied.
    revision: int
    # Both by incarnation. They are replaced, never edited, so a status can read them without the lock.
    tables: dict[int, Table] = field(default_factory=dict)
    lost: dict[int, TableStatus] = field(default_factory=dict)
    sessions: Sessions = field(default_factory=Sessions)
    # Differs from one process to the next, and is not stored: an export cannot outlive its slots.
    process: int = 0

    @property
    def bytes(self) -> int:
        return sum(table.bytes for table in self.tables.values())

    def check_cluster(self, cluster: int) -> None:
        if cluster != self.cluster:
            raise NotFound(
                f"expected cluster {self.cluster:016x}, got a call for {cluster:016x}; connect again"
            )

    def table(self, incarnation: int, revision: int | None = None) -> Table:
        table = self.tables.get(incarnation)
        if revision is not None and revision > self.revision:
            raise Unavailable(f"catalog revision {revision} has not arrived here yet")
        if table is None:
            if status := self.lost.get(incarnation):
                raise DataLoss(f"table {status.info.spec.name!r}: {status.lost}; restore it or drop it")
            raise NotFound(f"no table with incarnation {incarnation}: it was dropped")
        if revision is not None and revision != table.info.revision:
            raise SpecChanged(
                f"table {table.spec.name!r} is at revision {table.info.revision}, not {revision}"
            )
        return table

    def tables_of(self, call: Call) -> list[Table]:
        self.check_cluster(call.cluster)
        if call.epoch != EPOCH or call.shard != self.index:
            raise InvalidArgument(
                f"expected shard {self.index} in epoch {EPOCH}, got shard {call.shard} in epoch {call.epoch}"
            )
        if len(call.tables) != len(call.revisions):
            raise InvalidArgument(f"expected {len(call.tables)} revisions, got {len(call.revisions)}")
        return list(map(self.table, call.tables, call.revisions))

    def prepare(self, change: Change, restored: Mapping[int, Table]) -> Callable[[], None]:
        """Build the tables that `change` brings. The function returned installs them and cannot fail."""
        tables, lost = {}, {}
        for info in change.tables:
            key = info.incarnation
            source = change.copies.get(key, key)
            if key in restored:
                tables[key] = restored[key]
            elif source in self.lost:
                lost[key] = TableStatus(info=info, lost=self.lost[source].lost)
            elif info.revision != change.revision:
                tables[key] = self.tables[key]
            elif key in self.tables:
                tables[key] = self.tables[key].altered(info)
            else:
                images = [LiveImage(self.tables[source])] if source != key else []
                tables[key], _ = load_rows(info, self.index, self.shards, images)

        def install() -> None:
            for table in tables.values():
                table.settle()
            self.tables, self.lost, self.revision = tables, lost, change.revision

        return install
