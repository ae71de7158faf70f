"""Brings an heir's rows up to its sources', while those go on changing.

Every row that the heir has is as its source had it when the last pass began, or later. It may have rows
that are gone, and lack some for which there was no room: the last round sees to both.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from embedps._core.errors import Unavailable
from embedps._core.jit import Bytes, Ints
from embedps.v1.scaling_pb2 import BequeathRequest, Bequest, Inheritance
from embedps_server.shard.succession.heir_log import HeirLog
from embedps_server.shard.succession.sources import Copying, Sources
from embedps_server.store.succession import bequest, columns
from embedps_server.store.table import Table

# Sources remember only so many erasures. A row whose erasure is missed takes the room of a new one, which
# the last round must then fetch while calls wait.
_PAGES_BETWEEN_ERASURES = 16


class _Mark(NamedTuple):
    """A source's table, when the last whole pass over it began."""

    process: int = 0
    clock: int = 0


class RowCopier:
    def __init__(self, log: HeirLog, sources: Sources) -> None:
        self._log, self._sources = log, sources
        # By incarnation and source.
        self._marks: dict[tuple[int, int], _Mark] = {}
        # Likewise, the first erasure that has not been followed.
        self._erasures: dict[tuple[int, int], int] = {}
        self.copied = self._bytes_since_erasures = 0

    def make_pass(self, pace: float) -> Copying:
        for table in self._log.state.tables.values():
            yield from self._follow_erasures(table)
            for source in self._sources.of(table.share):
                while not (yield from self._follow_changes(table, source, pace)):
                    pass

    def make_last_pass(self, table: Table) -> Copying:
        for source in self._sources.of(table.share):
            has_mark = (table.info.incarnation, source) in self._marks
            if not (has_mark and (yield from self._follow_changes(table, source))):
                # That would take too long while calls wait.
                raise Unavailable(
                    f"all rows of shard {source} must be copied again, since a process restarted"
                )

    def _follow_erasures(self, table: Table) -> Copying:
        """Removes the rows that the sources have lost, as far as they remember them."""
        key = table.info.incarnation
        for source in self._sources.of(table.share):
            page = Bequest(is_last=(key, source) not in self._erasures)
            while not page.is_last:
                page, data = yield from self._sources.ask(
                    source, BequeathRequest.ERASURES, table=key, position=self._erasures[key, source]
                )
                ids = columns.from_bytes(columns.IDS, page.count, data)["id"]
                with self._log.locked():
                    ids = ids[table.find(ids).slots >= 0]
                yield from self.erase(table, np.unique(ids))
                self._erasures[key, source] = page.position

    def _keep_up_with_erasures(self, bytes_copied: int) -> Copying:
        """Those of every table, at no more than about one request for each full page of rows."""
        self._bytes_since_erasures += bytes_copied
        pages = max(_PAGES_BETWEEN_ERASURES, len(self._erasures))
        if self._bytes_since_erasures >= pages * bequest.PAGE_BYTES:
            self._bytes_since_erasures = 0
            for table in self._log.state.tables.values():
                yield from self._follow_erasures(table)

    def _follow_changes(
        self, table: Table, source: int, pace: float = 0
    ) -> Generator[Unavailable | None, None, bool]:
        """False if the source's process is another: its slots differ, and it may have lost records."""
        key, page, began = (table.info.incarnation, source), Bequest(), None
        mark = self._marks.get(key, _Mark())
        while not page.is_last:
            page, data = yield from self._sources.ask(
                source,
                BequeathRequest.CHANGES,
                table=key[0],
                since=mark.clock,
                position=page.position,
                pace=pace,
            )
            began = began or _Mark(page.process, page.clock)
            if page.process != (mark.process or began.process):
                self._marks.pop(key, None)
                return False
            self._erasures.setdefault(key, page.erasures)
            if page.count > table.capacity - len(table):
                yield from self._follow_erasures(table)
            self._write(table, page, data)
            # Not in the last round: a table that has its order is complete, and an erased id may be back.
            if not self._sources.order.is_final:
                yield from self._keep_up_with_erasures(len(data))
        assert began is not None
        self._marks[key] = began
        return True

    def fetch(self, table: Table, ids: Ints) -> Copying:
        """From sources that have retired."""
        owners, most = self._sources.placement(table.share).owners(ids), bequest.rows_per_page(table.share)
        for source in self._sources.of(table.share):
            own = ids[owners == source]
            for start in range(0, len(own), most):
                named = own[start : start + most].tobytes()
                page, data = yield from self._sources.ask(
                    source, BequeathRequest.NAMED_ROWS, table=table.info.incarnation, ids=named
                )
                self._write(table, page, data)

    def erase(self, table: Table, ids: Ints) -> Copying:
        yield from self._log.write_columns(Inheritance.ERASE, table, columns.IDS, {"id": ids})

    def _write(self, table: Table, page: Bequest, data: Bytes) -> None:
        count, types, room = page.count, columns.row_types(table.share), table.capacity - len(table)
        self.copied += count
        if count > room:
            rows = columns.from_bytes(types, count, data)
            with self._log.locked():
                is_new = table.find(rows["id"]).slots < 0
            if not (fits := ~is_new | (np.cumsum(is_new) <= room)).all():
                count = int(np.count_nonzero(fits))
                data = np.concatenate(columns.as_pieces(types, columns.picked(rows, fits)))
        if count:
            self._log.write(
                Inheritance(step=Inheritance.ROWS, table=table.info.incarnation, count=count), data
            )
