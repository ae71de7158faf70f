"""Deduplicating ids and sorting them by shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._batch.table_set import TableSet
from embedps._errors import InvalidArgument
from embedps._jit import AHEAD, Ints, Mask, Slots, kernel, mix64, prefetch_item, reads, writes
from embedps._limits import check_call_size
from embedps._placement import owner
from embedps._wire.layout import split

NO_PADDING: Mask = np.empty(0, np.bool_)


@kernel(
    *(reads(np.int64), reads(np.bool_), reads(np.int64, 2), reads(np.int64, 2)),
    *(writes(np.int32), writes(np.int64), writes(np.int32), writes(np.int32), writes(np.int64, 3)),
)
def _dedupe(
    ids: Ints,
    padding: Mask,
    ends: Ints,
    rules: Ints,
    seen: Slots,
    firsts: Ints,
    cells: Slots,
    where: Slots,
    counts: Ints,
) -> tuple[int, int]:
    """Number each table's distinct ids in order of first appearance.

    Fills `firsts` with them, `cells` with their shard * tables + table, and `where` with each id's number.
    Returns how many there are, and the position of an id that is out of range, or -1.
    """
    _, shards, tables = counts.shape
    distinct = start = 0
    for table in range(tables):
        lowest, highest, mixed, size = rules[table, 0], rules[table, 1], rules[table, 2] != 0, rules[table, 3]
        graded_end, end = ends[table, 0], ends[table, 1]
        # Sized for this table alone, to stay in cache.
        mask = 1
        while mask < 2 * (end - start):
            mask = 2 * mask + 1
        for i in range(mask + 1):
            seen[i] = -1
        for i in range(start, end):
            prefetch_item(seen, np.int64(mix64(ids[min(i + AHEAD, end - 1)])) & mask)
            id_ = ids[i]
            if len(padding) and padding[i]:
                where[i] = -1
                continue
            at = np.int64(mix64(id_)) & mask
            while seen[at] >= 0 and firsts[seen[at]] != id_:
                at = at + 1 & mask
            if seen[at] < 0:
                if not lowest <= id_ <= highest:
                    return distinct, i
                shard = owner(id_, mixed, size, shards)
                seen[at], firsts[distinct], cells[distinct] = distinct, id_, shard * tables + table
                counts[0, shard, table] += 1
                counts[1, shard, table] += i < graded_end
                distinct += 1
            where[i] = seen[at]
        start = end
    return distinct, -1


@kernel(reads(np.int64), writes(np.int32), writes(np.int64), writes(np.int32), writes(np.int64))
def _partition(firsts: Ints, cells: Slots, counts: Ints, where: Slots, distinct: Ints) -> None:
    """Sort `firsts` by cell into `distinct`, keeping their order. `cells` and `counts` are used up."""
    start = 0
    for cell in range(len(counts)):
        counts[cell], start = start, start + counts[cell]
    for number in range(len(distinct)):
        place = counts[cells[number]]
        counts[cells[number]] += 1
        distinct[place], cells[number] = firsts[number], place
    for i in range(len(where)):
        if where[i] >= 0:
            where[i] = cells[where[i]]


@dataclass(slots=True)
class Routes:
    # Distinct within each table. Sorted by shard, then by table, then by first appearance.
    ids: Ints
    # (shards, tables): how many of them go where.
    counts: Ints
    # (shards, tables): how many of each of those runs, from its start, can get a gradient.
    graded: Ints
    # For every id that was given, its index in `ids`; -1 for padding.
    where: Slots

    def by_shard(self, column: NDArray[Any]) -> list[NDArray[Any]]:
        """Cut an array that lines up with `ids`."""
        return split(column, self.counts.sum(axis=1).tolist())

    def only(self, kept: Mask) -> "Routes":
        """Without the ids that `kept` leaves out: `where` treats them as padding."""
        cells = np.repeat(np.arange(self.counts.size), self.counts.reshape(-1))
        counts = np.bincount(cells[kept], minlength=self.counts.size).reshape(self.counts.shape)
        renumbered = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1).astype(np.int32)
        return Routes(self.ids[kept], counts, counts, renumbered[self.where])


def route(
    tables: TableSet, ids: Ints, ends: Sequence[tuple[int, int]] = (), padding: Mask = NO_PADDING
) -> Routes:
    """`ids` holds each table's ids in turn. `ends` gives where its graded ones end, and where all do."""
    count = len(ids)
    check_call_size(8 * count, tables.label)
    ends_array = np.array(ends or [(count, count)], np.int64)
    counts = np.zeros((2, tables.shards, len(tables.specs)), np.int64)
    seen, firsts = np.empty(4 * count + 2, np.int32), np.empty(count, np.int64)
    cells, where = np.empty(count, np.int32), np.empty(count, np.int32)
    found, fault = _dedupe(ids, padding, ends_array, tables.rules, seen, firsts, cells, where, counts)
    if fault >= 0:
        spec = tables.specs[int(np.searchsorted(ends_array[:, 1], fault, "right"))]
        lowest, highest = spec._id_range
        raise InvalidArgument(
            f"table {spec.name!r}: expected ids from {lowest} to {highest}, got {ids[fault]}"
        )
    distinct = np.empty(found, np.int64)
    _partition(firsts, cells, counts[0].flatten(), where, distinct)
    return Routes(distinct, counts[0], counts[1], where)
