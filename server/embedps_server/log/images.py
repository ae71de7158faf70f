"""Table images as frames: every table's header, then chunks that name their table and column."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps.v1.storage_pb2 import ChunkHeader, TableHeader
from embedps_server.log.frames import FrameReader, FrameWriter
from embedps_server.log.kinds import CHUNK, MESSAGE
from embedps_server.store.arrays import with_fewer_slots
from embedps_server.store.capture import Piece
from embedps_server.store.image import ColumnChunk, columns_of
from embedps_server.store.loading import Loader
from embedps_server.store.table import Table
from embedps_server.store.table_share import Home, TableShare

# Synced so often that the journal's writes never queue behind much of an image's.
_UNSYNCED_BYTES = 8 << 20
# Version 1 has each header before its own table's columns, which are unnamed and come whole, in this order.
_COLUMNS_V1 = ("id", "recency", "born", "changed", "values", "state", "waiting_id", "waiting_count", "erased")


def write_headers(writer: FrameWriter, headers: Sequence[TableHeader]) -> None:
    for header in headers:
        writer.append(MESSAGE, header.SerializeToString())


def write_piece(writer: FrameWriter, piece: Piece) -> int:
    """Returns the bytes that it took."""
    start = writer.size
    for chunk in piece.chunks():
        header = ChunkHeader(table=chunk.table, column=chunk.column)
        writer.append(CHUNK, header.SerializeToString(), chunk.values.view(np.uint8))
        writer.uncache_beyond(_UNSYNCED_BYTES, sync=True)
    return writer.size - start


def read_images(reader: FrameReader, count: int) -> Iterator[TableHeader | ColumnChunk]:
    """`count` images. Headers come in order, each before its chunks; every column comes whole."""
    return _read_v1(reader, count) if reader.version == 1 else _read(reader, count)


def _read(reader: FrameReader, count: int) -> Iterator[TableHeader | ColumnChunk]:
    headers = [reader.message(TableHeader) for _ in range(count)]
    yield from headers
    columns = [columns_of(header) for header in headers]
    unread = {
        (table, name): column.rows * column.width
        for table, its_columns in enumerate(columns)
        for name, column in its_columns.items()
        if column.rows * column.width
    }
    while unread:
        frame = reader.expect(CHUNK)
        header = ChunkHeader.FromString(frame.message)
        if (key := (header.table, header.column)) not in unread:
            raise reader.damaged(
                f"table {header.table} has no column {header.column!r:.40}, or no more of it"
            )
        values: NDArray[Any] = frame.data.view(columns[header.table][header.column].dtype)
        unread[key] = _left(reader, unread[key], len(values))
        if not unread[key]:
            del unread[key]
        yield ColumnChunk(*key, values)


def _read_v1(reader: FrameReader, count: int) -> Iterator[TableHeader | ColumnChunk]:
    for table in range(count):
        yield (header := reader.message(TableHeader))
        columns = columns_of(header)
        for name in _COLUMNS_V1:
            unread = columns[name].rows * columns[name].width
            while unread:
                values: NDArray[Any] = reader.expect(CHUNK).data.view(columns[name].dtype)
                unread = _left(reader, unread, len(values))
                yield ColumnChunk(table, name, values)
        yield ColumnChunk(table, "waiting_recency", np.arange(header.waiting, dtype=np.int32))


def _left(reader: FrameReader, unread: int, read: int) -> int:
    if read > unread:
        raise reader.damaged("a column is longer than its table")
    return unread - read


def load_exact(reader: FrameReader, count: int, home: Home) -> dict[int, Table]:
    """The very tables that were saved, by incarnation."""
    tables: dict[int, Table] = {}
    loaders: list[Loader] = []
    for item in read_images(reader, count):
        if isinstance(item, ColumnChunk):
            loaders[item.table].add(item)
        else:
            tables[item.info.incarnation] = table = _table_for(item, home)
            loaders.append(Loader(table, exact=True))
            loaders[-1].begin(item)
    for loader in loaders:
        loader.finish()
    return tables


def _table_for(header: TableHeader, home: Home) -> Table:
    least = max(header.rows, header.waiting, header.erasures_kept)
    return with_fewer_slots(lambda most_slots: Table(TableShare(header.info, home, most_slots)), least)
