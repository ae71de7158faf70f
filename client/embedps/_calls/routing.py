"""Deduplicating ids and sorting them by shard."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._calls.table_set import TableSet
from embedps._core.errors import InvalidArgument
from embedps._core.jit import (
    AHEAD,
    Ints,
    Mask,
    Slots,
    indices,
    inline,
    kernel,
    mix64,
    prefetch_item,
    reads,
    writes,
)
from embedps._core.limits import check_call_size
from embedps._core.placement import owner
from embedps._wire.layout import split

NO_PADDING: Mask = np.empty(0, np.bool_)
# Above every position.
_UNUSED = 2**31 - 1
# Without it, ids could be chosen that all fall into one bucket. No result depends on it.
_SEED = secrets.randbits(63)


@inline
def _find_firsts(
    ids: Ints, padding: Mask, start: int, end: int, seed: int, seen: Slots, where: Slots
) -> None:
    """For the ids in this span, where each first appears in it; -1 for padding."""
    # Sized for this span alone, to stay in cache.
    mask = 1
    while mask < 2 * (end - start):
        mask = 2 * mask + 1
    for i in range(mask + 1):
        seen[i] = _UNUSED
    for i in indices(start, end):
        where[i] = np.int64(mix64(ids[i] ^ seed)) & mask
    for i in indices(start, end):
        prefetch_item(seen, where[min(i + 2 * AHEAD, end - 1)])
        if len(padding) and padding[i]:
            where[i] = -1
            continue
        # A new id meets itself. So no branch asks whether it is new, which could not be predicted.
        at, here = np.uint32(where[i]), np.int32(i)
        while ids[np.uint32(min(seen[at], here))] != ids[i]:
            at = np.uint32(at + 1 & mask)
        seen[at] = where[i] = min(seen[at], here)


@kernel(
    *(reads(np.int64), reads(np.bool_), reads(np.int64, 2), reads(np.int64, 2), np.int64),
    *(writes(np.int32), writes(np.int32), writes(np.int32), writes(np.int32), writes(np.int64, 3)),
)
def _dedupe(
    ids: Ints,
    padding: Mask,
    ends: Ints,
    rules: Ints,
    seed: int,
    seen: Slots,
    firsts: Slots,
    cells: Slots,
    where: Slots,
    counts: Ints,
) -> tuple[int, int]:
    """Fill `where` with the position at which each id first appears among its table's.

    Those positions go to `firsts` in order, and their shard * tables + table to `cells`.
    Returns how many there are, and the position of an id that is out of range, or -1.
    """
    _, shards, tables = counts.shape
    distinct = start = 0
    for table in range(tables):
        lowest, highest, mixed, size = rules[table, 0], rules[table, 1], rules[table, 2] != 0, rules[table, 3]
        graded_end, end, earlier = ends[table, 0], ends[table, 1], distinct
        _find_firsts(ids, padding, start, end, seed, seen, where)
        for i in indices(start, end):
            firsts[distinct] = i
            distinct += where[i] == i
        for number in indices(earlier, distinct):
            id_ = ids[firsts[number]]
            if not lowest <= id_ <= highest:
                return distinct, firsts[number]
            shard = owner(id_, mixed, size, shards)
            cells[number] = shard * tables + table
            counts[0, shard, table] += 1
            counts[1, shard, table] += firsts[number] < graded_end
        start = end
    return distinct, -1


@kernel(
    *(reads(np.int64), reads(np.int32), reads(np.int32)),
    *(writes(np.int64), writes(np.int32), writes(np.int32), writes(np.int64)),
)
def _partition(
    ids: Ints, firsts: Slots, cells: Slots, counts: Ints, places: Slots, where: Slots, distinct: Ints
) -> None:
    """Sort the first appearances by cell into `distinct`, keeping their order, and point `where` there.

    `counts` is used up, and `places` is scratch that is longer than `ids`.
    """
    start = 0
    for cell in range(len(counts)):
        counts[cell], start = start, start + counts[cell]
    for number in range(len(distinct)):
        place = counts[cells[number]]
        counts[cells[number]] += 1
        distinct[place], places[firsts[number]] = ids[firsts[number]], place
    places[-1] = -1
    for i in range(len(where)):
        where[i] = places[where[i]]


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
        return split(column, map(sum, self.counts.tolist()))

    def by_table(self) -> list[Ints]:
        """Where each table's ids are in `ids`."""
        tables = self._cells() % self.counts.shape[1]
        return split(np.argsort(tables, kind="stable"), self.counts.sum(axis=0).tolist())

    def _cells(self) -> Ints:
        return np.repeat(np.arange(self.counts.size), self.counts.reshape(-1))

    def deferring(self, deferred: Mask) -> tuple["Routes", Ints]:
        """With these ids behind the other graded ones of their run; and how many those others are."""
        cells, runs = self._cells(), self.counts.reshape(-1)
        ends = np.cumsum(runs) - runs + self.graded.reshape(-1)
        leads = (np.arange(len(cells)) < ends[cells]) & ~deferred
        order = np.lexsort((~leads, cells))
        moved = np.append(np.argsort(order), -1).astype(np.int32)
        leading = np.bincount(cells[leads], minlength=runs.size).reshape(self.counts.shape)
        return Routes(self.ids[order], self.counts, self.graded, moved[self.where]), leading

    def reached_by(self, spans: Sequence[slice]) -> Mask:
        """Which of `ids` were given within these spans."""
        # Padding marks the spare last entry.
        reached = np.zeros(len(self.ids) + 1, np.bool_)
        for span in spans:
            reached[self.where[span]] = True
        return reached[:-1]

    def only(self, kept: Mask) -> "Routes":
        """Without the ids that `kept` leaves out: `where` treats them as padding."""
        counts = np.bincount(self._cells()[kept], minlength=self.counts.size).reshape(self.counts.shape)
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
    seen, firsts = np.empty(4 * count + 2, np.int32), np.empty(count, np.int32)
    cells, where = np.empty(count, np.int32), np.empty(count, np.int32)
    found, fault = _dedupe(ids, padding, ends_array, tables.rules, _SEED, seen, firsts, cells, where, counts)
    if fault >= 0:
        spec = tables.specs[int(np.searchsorted(ends_array[:, 1], fault, "right"))]
        lowest, highest = spec._id_range
        raise InvalidArgument(
            f"table {spec.name!r}: expected ids from {lowest} to {highest}, got {ids[fault]}"
        )
    distinct = np.empty(found, np.int64)
    _partition(ids, firsts, cells, counts[0].flatten(), seen, where, distinct)
    return Routes(distinct, counts[0], counts[1], where)
