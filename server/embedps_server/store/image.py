"""A table as logical columns: what snapshots, checkpoints and clones are made of.

The columns come in this order, each in chunks: ids, recency ranks, born, changed, values, optimizer
state (one entry per row); waiting ids, their counts; erased ids.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embedps._errors import DataLoss
from embedps._jit import Mask
from embedps.v1 import shard_pb2, table_pb2
from embedps.v1.storage_pb2 import TableHeader
from embedps_server.store.erasures import Erasures
from embedps_server.store.table import Counters, Table

# Small enough to stay in cache between its checksum and its write.
_CHUNK_BYTES = 1 << 20


class Image(Protocol):
    header: TableHeader

    def column(self, dtype: DTypeLike, count: int) -> Iterator[NDArray[Any]]:
        """The flat chunks of the next column, which has `count` values. Each is good until the next."""


def header_of(table: Table) -> TableHeader:
    return TableHeader(
        info=table.info,
        index=table.index,
        shards=table.shards,
        rows=len(table),
        waiting=table.waiting.directory.size,
        clock=table.clock,
        oldest_cursor=table.oldest_cursor,
        erasures=table.erasures.total,
        erasures_kept=table.erasures.total - table.erasures.oldest,
        counters=counters_of(table),
    )


def counters_of(table: Table) -> shard_pb2.TableCounters:
    return shard_pb2.TableCounters(**dataclasses.asdict(table.counters))


def chunks_of(table: Table) -> Iterator[NDArray[Any]]:
    """Every column's chunks in turn, none of them empty. The table must not change meanwhile."""
    table.directory.order()
    entries = table.directory.entries[: table.directory.top]
    holes = len(table) < len(entries)
    per_row = [entries[field] for field in ("id", "place", "born", "changed")]
    for column in (*per_row, table.values[: len(entries)], table.state[: len(entries)]):
        for part in _slices(len(column), column[:1].nbytes):
            chunk = column[part][entries["place"][part] >= 0] if holes else np.ascontiguousarray(column[part])
            if chunk.size:
                yield chunk.reshape(-1)
    for column in table.waiting.contents():
        yield from (column[part] for part in _slices(len(column), 8))
    oldest, total = table.erasures.oldest, table.erasures.total
    for part in _slices(total - oldest, 8):
        yield table.erasures.read(oldest + part.start, oldest + part.stop)


def _slices(count: int, item_bytes: int) -> Iterator[slice]:
    if item_bytes:
        step = max(_CHUNK_BYTES // item_bytes, 1)
        yield from (slice(start, min(start + step, count)) for start in range(0, count, step))


class LiveImage:
    """The image of a table in memory."""

    def __init__(self, table: Table) -> None:
        self.header = header_of(table)
        self._chunks = chunks_of(table)

    def column(self, dtype: DTypeLike, count: int) -> Iterator[NDArray[Any]]:
        while count:
            chunk = next(self._chunks)
            count -= len(chunk)
            yield chunk


def load_exact(image: Image) -> Table:
    """The very table that was saved."""
    header = image.header
    table = Table(header.info, header.index, header.shards)
    _load(table, [image], exact=True)
    table.clock, table.oldest_cursor = header.clock, header.oldest_cursor
    table.counters = Counters(*(getattr(header.counters, each.name) for each in dataclasses.fields(Counters)))
    return table


def load_rows(
    info: table_pb2.TableInfo, index: int, shards: int, images: Sequence[Image]
) -> tuple[Table, int]:
    """A new table with the rows of `images` that belong to this shard, and how many did not fit."""
    table = Table(info, index, shards)
    return table, _load(table, images, exact=False)


def _load(table: Table, images: Sequence[Image], exact: bool) -> int:
    kept, dropped = _load_ids(table, images)
    start = 0
    for image, mask in zip(images, kept, strict=True):
        header = image.header
        for field in ("born", "changed"):
            _copy(image, np.int64, 1, mask, table.directory.entries[field][start:, None] if exact else None)
        _copy(image, np.float32, table.width, mask, table.values[start:])
        _copy(image, np.float32, table.state_width, mask, table.state[start:])
        start += int(np.count_nonzero(mask))
        waiting, counts = (_whole(image, np.int64, header.waiting) for _ in range(2))
        if header.shards == table.shards:
            table.waiting.load(waiting, counts)
        if exact:
            table.erasures = Erasures(table.history, header.erasures - header.erasures_kept)
        for chunk in image.column(np.int64, header.erasures_kept):
            if exact:
                table.erasures.record(chunk)
    return dropped


def _load_ids(table: Table, images: Sequence[Image]) -> tuple[list[Mask], int]:
    """Fill the directory. Returns which rows of each image it took, and how many it had no room for."""
    masks, ids, ages = [], [], []
    for image in images:
        rows = image.header.rows
        its_ids, ranks = _whole(image, np.int64, rows), _whole(image, np.int32, rows)
        masks.append(table.placement.owners(its_ids) == table.index)
        ids.append(its_ids[masks[-1]])
        ages.append((rows - 1 - ranks)[masks[-1]])
    if not images:
        return [], 0
    all_ids = np.concatenate(ids)
    order = _oldest_first(np.concatenate(ages), dense=len(images) == 1 and bool(masks[0].all()))
    dropped = max(len(order) - table.capacity, 0)
    if dropped:
        fits = np.ones(len(order), np.bool_)
        fits[order[:dropped]] = False
        all_ids, order = all_ids[fits], (np.cumsum(fits) - 1)[order[dropped:]]
        pieces = np.split(fits, np.cumsum([len(each) for each in ids[:-1]], dtype=np.int64))
        for mask, piece in zip(masks, pieces, strict=True):
            mask[np.flatnonzero(mask)] = piece
    table.make_room(len(all_ids), len(all_ids))
    table.directory.insert(all_ids, table.clock)
    table.directory.reorder(order)
    return masks, dropped


def _oldest_first(ages: NDArray[np.int32], dense: bool) -> NDArray[Any]:
    """Row numbers by falling age. One whole image has each age once, and needs no sort."""
    if not dense:
        return np.argsort(ages, kind="stable")[::-1]
    order = np.full(len(ages), -1, np.int32)
    order[ages] = np.arange(len(ages), dtype=np.int32)
    if (order < 0).any():
        raise DataLoss("the stored LRU order is not a permutation")
    return order[::-1]


def _whole(image: Image, dtype: DTypeLike, count: int) -> NDArray[Any]:
    out, start = np.empty(count, dtype), 0
    for chunk in image.column(dtype, count):
        out[start : start + len(chunk)] = chunk
        start += len(chunk)
    return out


def _copy(image: Image, dtype: DTypeLike, width: int, mask: Mask, out: NDArray[Any] | None) -> None:
    """Read a column of rows, and put those that `mask` picks at the start of `out`."""
    read = written = 0
    for chunk in image.column(dtype, len(mask) * width):
        rows = chunk.reshape(-1, width)
        picked = mask[read : read + len(rows)]
        read += len(rows)
        if out is not None:
            rows = rows if picked.all() else rows[picked]
            out[written : written + len(rows)] = rows
            written += len(rows)
