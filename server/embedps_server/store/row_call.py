"""A call for rows, as a step of the state machine. Serving and recovery both run it.

Constructing a call checks its form. `prepare` checks it against the rows and reserves memory. Neither
changes the logical state; `apply` then cannot fail. `reply` answers from the outcome, for a repeat too.
`finish` is the part of applying that the reply need not wait for; it must precede the state's next use.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from numpy.typing import NDArray

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Bytes, Ints
from embedps._core.limits import MAX_LISTS_PER_CALL
from embedps._wire.layout import Columns, Layout, Sizes, split
from embedps._wire.precision import ROW_DTYPES, all_finite, widen
from embedps._wire.records import CallLayouts, layouts_for
from embedps.v1 import shard_pb2
from embedps_server.store.id_checks import check_ids
from embedps_server.store.sessions import Outcome
from embedps_server.store.state import ShardState

# Gives the reply's arrays for a layout and the number of values in each column.
Allocate = Callable[[Layout, Sizes], Columns]
# Told how many more bytes of memory a call will take. It raises if there is no room for them.
ClaimRoom = Callable[[int], None]


class RowCall:
    method: ClassVar[str]
    request_type: ClassVar[Any]
    # Whether it is applied and journalled, or only read.
    changes = True
    repeats_tables: ClassVar[bool] = False
    # Whether it resets rows' ages, and so must know the time.
    uses_rows: ClassVar[bool] = False
    # The reply's columns that hold the outcome's numbers, one each.
    counts: ClassVar[tuple[str, ...]] = ()

    def __init__(self, state: ShardState, request: Any, data: Bytes) -> None:
        self.state, self.request = state, request
        call = request.call
        if not 1 <= len(call.tables) <= MAX_LISTS_PER_CALL:
            raise InvalidArgument(f"expected 1 to {MAX_LISTS_PER_CALL} tables, got {len(call.tables)}")
        self.tables = state.tables_of(call)
        if not self.repeats_tables and len(set(call.tables)) < len(self.tables):
            raise InvalidArgument("expected each table once")
        row_dtype = self._row_dtype()
        if row_dtype not in ROW_DTYPES:
            raise InvalidArgument(f"expected rows as one of {list(ROW_DTYPES)}, got {row_dtype[:40]!r}")
        shapes = [table.spec.value_shape for table in self.tables]
        self.layouts: CallLayouts = getattr(layouts_for(shapes, row_dtype), self.method.lower())
        self.ids: list[Ints] = []
        # Of rows in the reply: all else in it is no larger than the request.
        self.reply_bytes = 0
        self._read(self.layouts.request.read(call.columns, data, len(self.tables)))

    def _row_dtype(self) -> str:
        return "float32"

    def _read(self, columns: Columns) -> None:
        self.ids = self._lists(columns, "ids")

    def _lists(self, columns: Columns, path: str) -> list[Ints]:
        lists = split(columns[f"{path}:values"], columns[f"{path}:lengths"].tolist())
        for table, ids in zip(self.tables, lists, strict=True):
            check_ids(table, ids, path)
        return lists

    def _row_values(self) -> int:
        return sum([len(ids) * table.width for ids, table in zip(self.ids, self.tables, strict=True)])

    def _rows(self, flat: NDArray[Any]) -> list[NDArray[Any]]:
        """A column of rows as one (ids, width) array per list."""
        rows, start = [], 0
        for table, ids in zip(self.tables, self.ids, strict=True):
            stop = start + len(ids) * table.width
            rows.append(flat[start:stop].reshape(len(ids), table.width))
            start = stop
        return rows

    def _checked_rows(self, flat: NDArray[Any], path: str) -> list[NDArray[Any]]:
        if len(flat) != self._row_values():
            raise InvalidArgument(
                f"{path}: expected {self._row_values()} values, one row per id, got {len(flat)}"
            )
        if not all_finite(flat):
            raise InvalidArgument(f"{path}: expected finite values, got NaN or infinity")
        return self._rows(widen(flat))

    def earlier_outcome(self) -> Outcome | None:
        """What it came to, if this is a repeat of a call that was applied."""
        outcome = self.state.sessions.recall(self.request.call.ticket) if self.changes else None
        if outcome is not None and not self._could_give(outcome):
            raise InvalidArgument("ticket: its sequence number was used for another call")
        return outcome

    def _could_give(self, outcome: Outcome) -> bool:
        return outcome.method == self.method and len(outcome.numbers) == self._outcome_size()

    def _outcome_size(self) -> int:
        return 1

    def prepare(self, claim_room: ClaimRoom) -> None:
        pass

    def apply(self) -> Outcome:
        for table, ticks in zip(self.tables, self.request.call.elapsed, strict=False):
            table.age_by(ticks)
        outcome = self._apply()
        self.state.sessions.remember(self.request.call.ticket, outcome)
        return outcome

    def _apply(self) -> Outcome:
        raise NotImplementedError

    def finish(self) -> None:
        pass

    def reply(self, outcome: Any, message: shard_pb2.Reply, allocate: Allocate) -> None:
        """By default the outcome's numbers are the whole reply."""
        columns = allocate(self.layouts.reply, dict.fromkeys(self.counts, 1))
        for name, number in zip(self.counts, outcome.numbers, strict=True):
            columns[name][0] = number
