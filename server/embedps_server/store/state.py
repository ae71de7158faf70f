"""Everything that a shard holds."""

from dataclasses import dataclass, field, replace
from random import Random

from embedps._core.errors import DataLoss, InvalidArgument, NotFound, SpecChanged, Unavailable
from embedps.v1.control_pb2 import Change
from embedps.v1.shard_pb2 import Call, TableStatus
from embedps.v1.storage_pb2 import Heritage, Retirement
from embedps_server.config import FIRST_EPOCH
from embedps_server.store.sessions import Sessions
from embedps_server.store.table import Table
from embedps_server.store.table_share import Home


def check_same_cluster(ours: int, given: int) -> None:
    if given != ours:
        raise NotFound(
            f"this is another cluster: {ours:016x}, and the call is for {given:016x}; connect again"
        )


def check_same_epoch(ours: int, given: int) -> None:
    """For a call from another server, which may have reached a port that is used again."""
    if (given or FIRST_EPOCH) != ours:
        raise Unavailable(f"this shard is of epoch {ours}, not {given or FIRST_EPOCH}")


@dataclass
class ShardState:
    cluster: int
    home: Home
    # Differs from one process to the next, and is not stored: an export cannot outlive its slots.
    process: int
    # The last catalog change applied, and its id, or 0 if that is not known.
    revision: int
    change: int = 0
    # Where that change took rows from, for a coordinator that has lost its catalog.
    sources: Change = field(default_factory=Change)
    # Both by incarnation. They are replaced, never edited, so a status can read them without the lock.
    tables: dict[int, Table] = field(default_factory=dict)
    lost: dict[int, TableStatus] = field(default_factory=dict)
    sessions: Sessions = field(default_factory=Sessions)
    # False only while a journal of format version 1 is replayed, under which a push could overflow a row.
    keeps_rows_finite: bool = True
    epoch: int = FIRST_EPOCH
    # As a source, and as an heir. Both are replaced, never edited.
    retirement: Retirement = field(default_factory=Retirement)
    heritage: Heritage = field(default_factory=Heritage)

    @classmethod
    def empty(
        cls, cluster: int, index: int, shards: int, revision: int, random: Random, epoch: int = 0
    ) -> "ShardState":
        home = Home(index, shards, random.getrandbits(63))
        return cls(cluster, home, random.getrandbits(64), revision, epoch=epoch or FIRST_EPOCH)

    @classmethod
    def after_loss(cls, latest: Change, index: int, why: str, random: Random) -> "ShardState":
        """No rows, and every table of this change marked as lost."""
        state = cls.empty(latest.cluster, index, latest.shards, latest.revision, random, latest.epoch)
        state.lost = {info.incarnation: TableStatus(info=info, lost=why) for info in latest.tables}
        state.change = latest.id
        return state

    def copy(self) -> "ShardState":
        """As it is now, but for what is inside its tables."""
        return replace(self, sessions=self.sessions.copy())

    @property
    def bytes(self) -> int:
        return sum(table.bytes for table in self.tables.values())

    @property
    def stored_bytes(self) -> int:
        """No less than a snapshot takes, but for its headers."""
        sessions = self.sessions
        return self.bytes + sessions.bytes + 32 * len(sessions.active) + 16 * len(sessions.dormant)

    def last_change(self) -> Change:
        infos = [table.info for table in self.tables.values()] + [lost.info for lost in self.lost.values()]
        change = Change(cluster=self.cluster, shards=self.home.shards, revision=self.revision, id=self.change)
        change.epoch = self.epoch if self.epoch > FIRST_EPOCH else 0
        change.tables.extend(sorted(infos, key=lambda info: info.spec.name))
        change.MergeFrom(self.sources)
        return change

    def note_change(self, change: Change) -> None:
        self.revision, self.change = change.revision, change.id
        self.sources = Change(copies=change.copies, restore=change.restore if change.restore.shards else None)

    def check_cluster(self, cluster: int) -> None:
        check_same_cluster(self.cluster, cluster)

    @property
    def is_inheriting(self) -> bool:
        return bool(self.heritage.scaling) and not self.heritage.retirement

    @property
    def is_paused(self) -> bool:
        """Whether only a scaling may change it."""
        return self.retirement.holds or self.is_inheriting

    def check_epoch(self, epoch: int) -> None:
        """0 is for a caller that does not say."""
        if 0 < epoch < self.epoch:
            raise Unavailable(f"the cluster was scaled: this shard is of epoch {self.epoch}, not {epoch}")
        if epoch > self.epoch:
            raise InvalidArgument(f"expected epoch {self.epoch}, got {epoch}")

    def check_serving(self) -> None:
        if self.retirement.holds:
            raise Unavailable("the shard is handing its rows over to new shards")
        if self.is_inheriting:
            raise DataLoss(
                "this replica never got all its rows when the cluster was scaled; "
                "delete its folder, restart it, promote it and restore the tables"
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
        index, epoch = self.home.index, self.epoch
        if call.epoch != epoch or call.shard != index:
            self.check_epoch(min(call.epoch, epoch))
            raise InvalidArgument(
                f"expected shard {index} in epoch {epoch}, got shard {call.shard} in epoch {call.epoch}"
            )
        if len(call.tables) != len(call.revisions):
            raise InvalidArgument(f"expected {len(call.tables)} revisions, got {len(call.revisions)}")
        return list(map(self.table, call.tables, call.revisions))
