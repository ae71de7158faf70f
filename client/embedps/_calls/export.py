"""Exports: a page from every shard at a time, and the cursor that leads to the next."""

import base64
import struct
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from embedps._batch.table_set import table_set
from embedps._errors import CursorExpired, InvalidArgument, Unavailable
from embedps._jit import Floats, Ints
from embedps._limits import export_page_bytes
from embedps._rows import Rows
from embedps._spec import TableSpec, default_seed
from embedps._transport.connection import Connection
from embedps._transport.exchange import exchange
from embedps._transport.part import Part
from embedps.v1.shard_pb2 import ExportRequest, Scan

T = TypeVar("T")
# Takes a page's ids, flat values and erased ids, which are good only until it returns.
_Take = Callable[[Ints, Floats, Ints], T]

_CURSOR_PREFIX = "c1."


class _Interrupted(Exception):
    """A shard restarted, so pages that follow would not line up with those before."""


class _Export:
    def __init__(
        self, connection: Connection, incarnation: int, since: str | None, ids_only: bool = False
    ) -> None:
        self._connection, self._incarnation, self._ids_only = connection, incarnation, ids_only
        shards = len(connection.links)
        self._owner = (default_seed(self.spec.name), connection.cluster, incarnation)
        self._since = [[]] * shards if since is None else self._read_cursor(since, shards)
        self._scans: list[Scan | None] = [None] * shards

    @property
    def spec(self) -> TableSpec:
        return self._connection.tables[self._incarnation].spec

    def _read_cursor(self, cursor: Any, shards: int) -> list[list[int]]:
        what = f"export of table {self.spec.name!r}"
        try:
            raw = base64.urlsafe_b64decode(cursor.removeprefix(_CURSOR_PREFIX))
            owner, positions = (
                struct.unpack_from("<3Q", raw),
                np.frombuffer(raw, "<i8", offset=24).reshape(-1, 2),
            )
        except (AttributeError, TypeError, ValueError, struct.error):
            owner = ()
        if owner[:1] != self._owner[:1]:
            raise InvalidArgument(f"{what}: since: expected a cursor of this table, got {cursor!r:.80}")
        if owner != self._owner:
            raise CursorExpired(
                f"{what}: the cursor is from an earlier table of this name; take a full export"
            )
        if len(positions) != shards:
            raise InvalidArgument(f"{what}: since: the cursor is cut short")
        return positions.tolist()

    def cursor(self) -> str:
        positions = [number for scan in self._scans if scan is not None for number in scan.cursor]
        return (
            _CURSOR_PREFIX
            + base64.urlsafe_b64encode(
                struct.pack(f"<3Q{len(positions)}q", *self._owner, *positions)
            ).decode()
        )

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

    def _round(self, shards: list[int], take: _Take[T]) -> list[T]:
        connection = self._connection
        deadline, tables = connection.deadline(), table_set(connection, [self._incarnation])
        parts, reply_bytes = [], export_page_bytes(tables.shards) + 256
        for shard in shards:
            request, since = tables.request(ExportRequest, shard), self._since[shard]
            request.ids_only = self._ids_only
            if (scan := self._scans[shard]) is not None:
                request.scan.CopyFrom(scan)
            link, layouts = connection.links[shard], tables.layouts.export
            parts.append(Part(link, "Export", request, layouts, [len(since)], reply_bytes, False, deadline))
            parts[-1].columns[0][:] = since

        def finish() -> list[T]:
            for part in parts:
                if part.reply.scan.stage == Scan.INTERRUPTED:
                    raise _Interrupted(part.link.index)
                self._scans[part.link.index] = part.reply.scan
            return [take(*part.reply_columns) for part in parts if any(map(len, part.reply_columns))]

        return exchange(
            connection,
            f"export of {tables.label}",
            parts,
            deadline,
            finish,
            lambda: self._round(shards, take),
        )

    def as_rows(self, ids: Ints, values: Floats, erased: Ints, **attributes: Any) -> Rows:
        values = values.reshape(len(ids), *self.spec.value_shape)
        return Rows(ids, values, erased=erased, full=not self._since[0], **attributes)


def _copies(*page: Any) -> list[Any]:
    return [column.copy() for column in page]


def _nothing() -> list[Any]:
    return [np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64)]


def export_chunks(
    connection: Connection, incarnation: int, since: str | None, finished: Callable[[str], None]
) -> Iterator[Rows]:
    export = _Export(connection, incarnation, since)

    def chunks() -> Iterator[Rows]:
        continues = False
        try:
            for page in export.pages(_copies):
                yield export.as_rows(*page, continues=continues)
                continues = True
        except _Interrupted as interruption:
            (shard,) = interruption.args
            message = f"export of table {export.spec.name!r}: shard {shard} restarted; export again"
            raise Unavailable(message, (shard,)) from None
        except Unavailable as error:
            raise Unavailable(str(error), error.shards) from None
        finished(export.cursor())
        yield export.as_rows(*_nothing(), continues=continues, cursor=export.cursor())

    return chunks()


def _restarting(whole: Callable[[], T]) -> T:
    """Nothing has been handed out yet, so a shard's restart need not be seen."""
    while True:
        try:
            return whole()
        except _Interrupted:
            continue
        except Unavailable as error:
            raise Unavailable(str(error), error.shards, lambda: _restarting(whole)) from None


def export_ids(connection: Connection, incarnation: int) -> Ints:
    def whole() -> Ints:
        pages = _Export(connection, incarnation, None, ids_only=True).pages(_copies)
        return np.concatenate([page[0] for page in (_nothing(), *pages)])

    return _restarting(whole)


def export_rows(connection: Connection, incarnation: int, since: str | None) -> Rows:
    def delta() -> Rows:
        export = _Export(connection, incarnation, since)
        ids, values, erased = map(np.concatenate, zip(_nothing(), *export.pages(_copies), strict=True))
        return export.as_rows(ids, values, np.unique(erased), cursor=export.cursor())

    def full() -> Rows:
        # Pages go straight into place, so the table is never held twice.
        export, (ids, values, erased), count = _Export(connection, incarnation, None), _nothing(), 0

        def take(page_ids: Ints, page_values: Floats, _erased: Ints) -> None:
            nonlocal ids, values, count
            width = export.spec._width
            if not count:
                ids, values = (
                    np.empty(export.most_rows, np.int64),
                    np.empty(export.most_rows * width, np.float32),
                )
            ids[count : count + len(page_ids)] = page_ids
            values[count * width : (count + len(page_ids)) * width] = page_values
            count += len(page_ids)

        for _ in export.pages(take):
            pass
        return export.as_rows(
            ids[:count], values[: count * export.spec._width], erased, cursor=export.cursor()
        )

    return _restarting(full if since is None else delta)
