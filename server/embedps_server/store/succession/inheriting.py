"""An heir's record, as a step of the state machine. Serving and recovery both run it."""

from collections.abc import Iterable

from embedps._core.jit import Bytes
from embedps._core.messages import copied
from embedps.v1.scaling_pb2 import Inheritance
from embedps.v1.table_pb2 import TableInfo
from embedps_server.store.admission import WaitingRoom
from embedps_server.store.arrays import with_fewer_slots
from embedps_server.store.eviction.policy import Progress
from embedps_server.store.row_call import ClaimRoom
from embedps_server.store.rows import row_kernels
from embedps_server.store.sessions import Session, Sessions
from embedps_server.store.state import ShardState
from embedps_server.store.stored_sessions import loaded_floors, loaded_session
from embedps_server.store.succession import columns
from embedps_server.store.table import Counters, Table
from embedps_server.store.table_share import TableShare


class Inheriting:
    """The constructor reserves memory and may fail, and changes nothing. `apply` then cannot fail."""

    def __init__(self, state: ShardState, record: Inheritance, data: Bytes, claim_room: ClaimRoom) -> None:
        self._state, self._record = state, record
        prepare, self.apply = {
            Inheritance.OPEN: (self._prepare_tables, self._open),
            Inheritance.ROWS: (self._prepare_rows, self._write_rows),
            Inheritance.ERASE: (self._prepare_erasure, self._erase),
            Inheritance.ORDER: (self._prepare_order, self._order),
            Inheritance.WAITING: (self._prepare_waiting, self._add_waiting),
            Inheritance.SESSIONS: (self._prepare_sessions, self._add_sessions),
            Inheritance.SEAL: (lambda _data: 0, self._seal),
        }[record.step]
        claim_room(prepare(data))

    def _prepare_tables(self, _data: Bytes) -> int:
        """Each of these returns the bytes that the step adds."""
        self._tables = self._state.tables or {
            info.incarnation: self._new_table(copied(info)) for info in self._record.latest.tables
        }
        shares = [table.share for table in self._tables.values()]
        self._rooms = [
            WaitingRoom(each.waiting_room, each.home.hash_seed, each.most_slots) for each in shares
        ]
        return 0

    def _new_table(self, info: TableInfo) -> Table:
        return with_fewer_slots(lambda most_slots: Table(TableShare(info, self._state.home, most_slots)), 0)

    def _open(self) -> None:
        state, latest = self._state, self._record.latest
        for table, room in zip(self._tables.values(), self._rooms, strict=True):
            table.waiting = room
        state.tables, state.sessions = self._tables, Sessions()
        state.heritage = copied(self._record.heritage)
        state.note_change(latest)

    def _read(self, data: Bytes, types: columns.Types | None = None) -> None:
        self._columns = columns.from_bytes(types or columns.IDS, self._record.count, data)
        self._found = self._table.find(self._columns["id"])

    @property
    def _table(self) -> Table:
        return self._state.table(self._record.table)

    def _prepare_rows(self, data: Bytes) -> int:
        table = self._table
        self._read(data, columns.row_types(table.share))
        table.check_size(size := len(table) + self._found.absent)
        table.directory.make_room(size, self._found.absent)
        return table.growth(size)

    def _write_rows(self) -> None:
        table, (ids, slots, absent) = self._table, self._found
        table.directory.before_change(slots)
        if absent:
            is_new = slots < 0
            slots[is_new] = table.directory.insert(ids[is_new], 0)
        # No cursor outlasts a scaling, so only `born` still has a meaning.
        for name in ("born", "changed"):
            table.directory.entries[name][slots] = self._columns["born"]
        row_kernels.overwrite(table.rows, slots, self._columns["words"], 0)

    def _prepare_erasure(self, data: Bytes) -> int:
        self._read(data)
        return 0

    def _erase(self) -> None:
        slots = self._found.slots
        self._table.directory.remove(slots[slots >= 0])

    def _prepare_order(self, data: Bytes) -> int:
        self._read(data, columns.order_types(self._table.share))
        assert not self._found.absent
        self._table.directory.make_room(len(self._table), self._record.count)
        return 0

    def _order(self) -> None:
        directory, slots = self._table.directory, self._found.slots
        directory.refresh(slots)
        if "score" in self._columns:
            directory.policy.set_scores(slots, self._columns["score"])
        if directory.ages:
            directory.ages.set(slots, self._columns["age"])

    def _prepare_waiting(self, data: Bytes) -> int:
        waiting, count = self._table.waiting, self._record.count
        self._columns = columns.from_bytes(columns.WAITING, count, data)
        waiting.make_room(count)
        return waiting.growth(count)

    def _add_waiting(self) -> None:
        self._table.waiting.load(self._columns["id"], self._columns["count"])

    def _prepare_sessions(self, _data: Bytes) -> int:
        record = self._record
        self._sessions: Iterable[tuple[int, Session]] = [loaded_session(each) for each in record.sessions]
        return 0

    def _add_sessions(self) -> None:
        self._state.sessions.take_over(self._sessions, loaded_floors(self._record.retired_sessions))

    def _seal(self) -> None:
        for key, totals in self._record.totals.items():
            table = self._state.table(key)
            table.clock = table.oldest_cursor = totals.clock
            table.counters = Counters.from_message(totals.counters)
            if table.directory.policy.score_reader():
                table.directory.take_policy(table.directory.policy, Progress(totals.sheltered))
        self._state.heritage = copied(self._record.heritage)
