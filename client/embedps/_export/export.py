"""Exports: a page from every shard at a time, and the cursor that leads to the next."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from embedps._calls.exchange import Exchange
from embedps._calls.failures import repeatable
from embedps._calls.requests import Requests, spread
from embedps._calls.stats import table_stats
from embedps._calls.table_set import table_set
from embedps._core import packed_rows
from embedps._core.errors import CursorExpired, InvalidArgument, Unavailable
from embedps._core.jit import Floats, Ints
from embedps._core.limits import export_page_bytes
from embedps._core.spec import TableSpec, default_seed
from embedps._export.cursors import Chunk, Position, position_of
from embedps._export.row_map import RowMap
from embedps._export.rows import Rows
from embedps._transport import late_pushes
from embedps._transport.connection import Connection
from embedps._transport.retry import Deadline
from embedps.v1.shard_pb2 import Scan

T = TypeVar("T")
# Takes a page's ids, flat values and erased ids, which are good only until it returns.
_Take = Callable[[Ints, Floats, Ints], T]
# The same to keep, with packed rows.
_Page = tuple[Ints, Floats, Ints]
_FIRST_EPOCH = 1


class _Interrupted(Exception):
    """Pages that follow would not line up with those before. Its arguments are why, and on which shards."""


class _Export:
    def __init__(
        self, connection: Connection, incarnation: int, since: str | None, ids_only: bool = False
    ) -> None:
        self._connection, self._incarnation, self._ids_only = connection, incarnation, ids_only
        late_pushes.confirm(connection.cluster)
        topology = connection.open()
        self._owner = (default_seed(self.spec.name), topology.cluster, incarnation)
        self._epoch, shards = topology.epoch, len(topology.links)
        self._since = [[]] * shards if since is None else self._read_cursor(since, shards)
        self._given_since = since
        self._scans: list[Scan | None] = [None] * shards

    @property
    def spec(self) -> TableSpec:
        return self._connection.tables[self._incarnation].spec

    def _read_cursor(self, cursor: Any, shards: int) -> list[list[int]]:
        what = f"export of table {self.spec.name!r}"
        owner, numbers = position_of(cursor) or ((), ())
        if owner[:1] != self._owner[:1]:
            raise InvalidArgument(f"{what}: since: expected a cursor of this table, got {cursor!r:.80}")
        if owner != self._owner:
            raise CursorExpired(
                f"{what}: the cursor is from an earlier table of this name; take a full export"
            )
        if len(numbers) != 2 * shards:
            # Another client may have heard of a scaling before this one.
            table_stats(self._connection, self._incarnation)
            self._check_epoch(self._connection.open().epoch)
            if numbers and self._epoch != _FIRST_EPOCH:
                raise CursorExpired(
                    f"{what}: the cursor is from before the cluster was scaled; take a full export"
                )
            raise InvalidArgument(f"{what}: since: the cursor is cut short")
        return [list(numbers[2 * shard : 2 * shard + 2]) for shard in range(shards)]

    def _check_epoch(self, latest: int) -> None:
        if latest != self._epoch:
            raise _Interrupted("the cluster was scaled", ())

    def cursor(self) -> str:
        numbers = [number for scan in self._scans if scan is not None for number in scan.cursor]
        return Position(self._owner, numbers).text()

    @property
    def most_rows(self) -> int:
        """Known from the first pages on."""
        return sum(scan.rows for scan in self._scans if scan is not None)

    def pages(self, take: _Take[T]) -> Iterator[T]:
        """Every shard's erasures come before any rows."""
        while True:
            stages = [-1 if scan is None else scan.stage for scan in self._scans]
            if min(stages) == Scan.DONE:
                return
            yield from self._round(
                [shard for shard, stage in enumerate(stages) if stage == min(stages)], take
            )

    def _round(self, shards: list[int], take: _Take[T], deadline: Deadline | None = None) -> list[T]:
        connection = self._connection
        deadline, tables = deadline or connection.deadline(), table_set(connection, [self._incarnation])
        self._check_epoch(tables.epoch)
        since = spread(np.fromiter(chain(*self._since), np.int64), map(len, self._since))
        requests = Requests(connection, tables, "Export", [[since]], deadline)
        calls = [
            requests.to(shard, export_page_bytes(tables.shards) + 256, changes=False) for shard in shards
        ]
        for call in calls:
            call.request.ids_only = self._ids_only
            if (scan := self._scans[call.link.index]) is not None:
                call.request.scan.CopyFrom(scan)

        def finish() -> list[T]:
            for call in calls:
                if call.reply.scan.stage == Scan.INTERRUPTED:
                    shard = call.link.index
                    raise _Interrupted(
                        f"shard {shard} restarted or failed over, or the table shrank", (shard,)
                    )
                self._scans[call.link.index] = call.reply.scan
            pages = [call.reply_columns for call in calls if any(map(len, call.reply_columns.values()))]
            return [take(page["ids"], page["values"], page["erased"]) for page in pages]

        what, again = f"export of {tables.label}", partial(self._round, shards, take)
        return Exchange(connection, what, tables, calls, finish, again, lambda _: again).run(deadline)

    def copies(self, dtype: str) -> _Take[_Page]:
        def take(ids: Ints, values: Floats, erased: Ints) -> _Page:
            rows = values.reshape(len(values) // self.spec._width, self.spec._width)
            return (
                ids.copy(),
                rows.copy() if dtype == "float32" else packed_rows.pack(ids, rows, dtype),
                erased.copy(),
            )

        return take

    def nothing(self, dtype: str) -> _Page:
        return np.empty(0, np.int64), packed_rows.empty(0, self.spec._width, dtype), np.empty(0, np.int64)

    def as_rows(self, ids: Ints, packed: Floats, erased: Ints, dtype: str, **attributes: Any) -> Rows:
        rows, since = RowMap(ids, packed, self.spec.value_shape, dtype), self._given_since
        return Rows._of(rows, erased=erased, full=since is None, since=since, **attributes)


def export_chunks(
    connection: Connection, incarnation: int, since: str | None, dtype: str, finished: Callable[[str], None]
) -> Iterator[Rows]:
    name = secrets.token_hex(8)

    def begin() -> _Export:
        try:
            return _restarting(partial(_Export, connection, incarnation, since))
        except Unavailable as error:
            raise Unavailable(str(error), error.shards) from None

    def as_chunk(export: _Export, page: _Page, number: int, **attributes: Any) -> Rows:
        chunk = Chunk(name, number, export.cursor())
        return export.as_rows(*page, dtype, continues=number > 0, chunk=chunk, **attributes)

    def chunks(export: _Export) -> Iterator[Rows]:
        number = 0
        try:
            for page in export.pages(export.copies(dtype)):
                yield as_chunk(export, page, number)
                number += 1
        except _Interrupted as interruption:
            why, shards = interruption.args
            if number:
                raise Unavailable(
                    f"export of table {export.spec.name!r}: {why}; export again", shards
                ) from None
        except Unavailable as error:
            raise Unavailable(str(error), error.shards) from None
        else:
            finished(export.cursor())
            yield as_chunk(export, export.nothing(dtype), number, cursor=export.cursor())
            return
        yield from chunks(begin())

    return chunks(begin())


def _restarting(whole: Callable[[], T]) -> T:
    """Nothing has been handed out yet, so a shard's restart or a scaling need not be seen."""
    while True:
        with suppress(_Interrupted):
            return whole()


def export_ids(connection: Connection, incarnation: int) -> Ints:
    def whole() -> Ints:
        pages = _Export(connection, incarnation, None, ids_only=True).pages(lambda ids, *_: ids.copy())
        return np.concatenate([np.empty(0, np.int64), *pages])

    return repeatable(partial(_restarting, whole))


def export_rows(connection: Connection, incarnation: int, since: str | None, dtype: str = "float32") -> Rows:
    def delta() -> Rows:
        export = _Export(connection, incarnation, since)
        pages = list(export.pages(export.copies(dtype))) or [export.nothing(dtype)]
        ids, packed, erased = map(np.concatenate, zip(*pages, strict=True))
        return export.as_rows(ids, packed, np.unique(erased), dtype, cursor=export.cursor())

    def full() -> Rows:
        # Pages go straight into place, so the table is never held twice, nor as float32 unless it is kept so.
        export, count = _Export(connection, incarnation, None), 0
        ids, packed, erased = export.nothing(dtype)

        def take(page_ids: Ints, values: Floats, _erased: Ints) -> None:
            nonlocal ids, packed, count
            width, stop = export.spec._width, count + len(page_ids)
            if not count:
                ids, packed = (
                    np.empty(export.most_rows, np.int64),
                    packed_rows.empty(export.most_rows, width, dtype),
                )
            ids[count:stop] = page_ids
            packed[count:stop] = packed_rows.pack(page_ids, values.reshape(len(page_ids), width), dtype)
            count = stop

        for _ in export.pages(take):
            pass
        page = (ids[:count], packed[:count], erased) if count else export.nothing(dtype)
        return export.as_rows(*page, dtype, cursor=export.cursor())

    return repeatable(partial(_restarting, full if since is None else delta))
