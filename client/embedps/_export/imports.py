"""A table that is a copy of another remembers, in the catalog, which export it last took."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

from embedps._calls.stats import table_stats
from embedps._core.errors import Unavailable
from embedps._export.cursors import Chunk, check_belongs, position_of
from embedps._transport.connection import Connection
from embedps.v1.coordinator_pb2 import AlterTableRequest


class Arrival(NamedTuple):
    """An export, or a chunk of one, on its way into a table."""

    connection: Connection
    incarnation: int
    is_delta: bool
    since: str | None
    cursor: str | None
    chunk: Chunk | None = None

    @property
    def _end(self) -> str | None:
        return self.cursor or (self.chunk.end if self.chunk else None)

    @property
    def _is_foreign(self) -> bool:
        here, there = position_of(self.connection.tables[self.incarnation].imported), position_of(self._end)
        return here is not None and there is not None and here.owner != there.owner

    def check(self, warn: Callable[[str], None]) -> None:
        """Raises for a delta that does not belong. The table's spec must be fresh."""
        version = self.connection.tables[self.incarnation]
        what = f"table {version.spec.name!r}"
        if not self.is_delta or position_of(self._end) is None:
            return
        if self._is_foreign:
            # A table may gather several others' rows.
            warn(f"{what} is a copy of another table than this delta's")
        elif version.imported:
            check_belongs(version.imported, self.since, self._end, f"update of {what}")
        else:
            warn(
                f"{what} has no record of the export that this delta follows; replace its rows by a full one"
            )

    def begin(self, replace: bool) -> None:
        """Before the first change: if it ends half-way, the table is a copy of nothing."""
        if replace or (not self.is_delta and self._end):
            note_import(self.connection, self.incarnation, "")

    def end(self, rows: int, warn: Callable[[str], None]) -> None:
        """After the last change. `rows` is how many distinct ids it had."""
        connection, cursor = self.connection, self.cursor
        if self.chunk is not None:
            export, taken = connection.chunks_taken.get(self.incarnation, ("", {}))
            taken = (taken if export == self.chunk.export else {}) | {self.chunk.number: rows}
            connection.chunks_taken[self.incarnation], rows = (self.chunk.export, taken), sum(taken.values())
            if cursor and len(taken) <= self.chunk.number:
                warn("this client has not put all of that export's chunks into the table")
                cursor = ""
        if cursor is None or (self.is_delta and self._is_foreign):
            return
        try:
            is_copy = self.is_delta or table_stats(connection, self.incarnation).rows == rows
            note_import(connection, self.incarnation, cursor if is_copy and position_of(cursor) else "")
        except Unavailable as error:
            warn(f"the rows are in, but the table cannot note their cursor: {error}")


def warn_caller(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def note_import(connection: Connection, incarnation: int, cursor: str) -> None:
    """With "", it forgets."""
    if cursor != connection.tables[incarnation].imported:
        request = AlterTableRequest(incarnation=incarnation, imported=cursor)
        connection.change("AlterTable", request, lambda done: connection.tables.learn(done.tables[0]))
