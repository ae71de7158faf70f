"""Reading, a page at a time, what falls to one heir of a source's table."""

from typing import NamedTuple

import numpy as np

from embedps._core.jit import AHEAD, Ints, Slots, kernel, prefetch_item, reads, writes
from embedps._core.placement import Placement, owner
from embedps_server.store.directory import Directory
from embedps_server.store.index.entries import ABSENT, ENTRY, Entries
from embedps_server.store.rows import row_kernels
from embedps_server.store.succession import columns
from embedps_server.store.succession.columns import Columns
from embedps_server.store.table import Table
from embedps_server.store.table_share import TableShare

# Each holds the shard for a few milliseconds, and keeps a page within a message.
PAGE_BYTES, IDS_PER_PAGE = 2 << 20, 1 << 19


class Page(NamedTuple):
    columns: Columns
    # Where the next begins.
    position: int
    is_last: bool


class Census(NamedTuple):
    """A directory from least to most recent. It is good until that changes."""

    slots: Slots
    ids: Ints

    @classmethod
    def of(cls, directory: Directory) -> "Census":
        slots = directory.order()
        ids = np.empty(len(slots), np.int64)
        _gather_ids(directory.entries, slots, ids)
        return cls(slots, ids)


def rows_per_page(share: TableShare) -> int:
    return max(PAGE_BYTES // columns.bytes_per_id(columns.row_types(share)), 1)


class Portion:
    """The ids of one heir. Its methods need the shard's lock."""

    def __init__(self, table: Table, heir: int, heirs: int) -> None:
        place = Placement.of(table.spec.index_num, heirs)
        self._table, self._rule = table, (place.mixed, place.range_size, heirs, heir)

    def _positions(self, ids: Ints) -> Slots:
        positions = np.empty(len(ids), np.int32)
        return positions[: _find_owned(ids, *self._rule, positions)]

    def erasures(self, position: int) -> Page:
        erasures = self._table.erasures
        start = min(max(position, erasures.oldest), erasures.total)
        ids = erasures.read(start, stop := min(start + IDS_PER_PAGE, erasures.total))
        return Page({"id": ids[self._positions(ids)]}, stop, stop == erasures.total)

    def changes(self, since: int, position: int) -> Page:
        directory, slots = self._table.directory, np.empty(rows_per_page(self._table.share), np.int32)
        start = min(position, directory.top)
        stop = min(start + 2 * IDS_PER_PAGE, directory.top)
        found, stop = _find_changed(directory.entries, start, stop, since, *self._rule, slots)
        return Page(self._rows(slots[:found]), stop, stop == directory.top)

    def named_rows(self, ids: Ints) -> Page:
        slots = self._table.find(ids[: rows_per_page(self._table.share)]).slots
        return Page(self._rows(slots[slots >= 0]), 0, True)

    def _rows(self, slots: Slots) -> Columns:
        table, words = self._table, np.empty((len(slots), self._table.share.words), np.float32)
        row_kernels.gather(table.rows, 0, slots, words)
        entries = table.directory.entries
        return {"id": entries["id"][slots], "born": entries["born"][slots], "words": words}

    def _ranked(self, census: Census, position: int) -> tuple[Page, Slots]:
        count = len(census.ids)
        start = min(position, count)
        stop = min(start + IDS_PER_PAGE, count)
        positions = self._positions(census.ids[start:stop]) + np.int32(start)
        ranked = {"id": census.ids[positions], "rank": np.int32(count - 1) - positions}
        return Page(ranked, stop, stop == count), positions

    def order(self, census: Census, position: int) -> Page:
        directory, (page, positions) = self._table.directory, self._ranked(census, position)
        if read_scores := directory.policy.score_reader():
            page.columns["score"] = read_scores(census.slots[positions])
        if directory.ages:
            page.columns["age"] = directory.ages.reader()(census.slots[positions])
        return page

    def waiting(self, census: Census, position: int) -> Page:
        page, positions = self._ranked(census, position)
        page.columns["count"] = self._table.waiting.counts[census.slots[positions]]
        return page


@kernel(reads(ENTRY), reads(np.int32), writes(np.int64))
def _gather_ids(entries: Entries, slots: Slots, ids: Ints) -> None:
    for i in range(len(slots)):
        prefetch_item(entries, slots[min(i + 4 * AHEAD, len(slots) - 1)])
        ids[i] = entries[slots[i]].id


@kernel(reads(np.int64), np.bool_, np.int64, np.int64, np.int64, writes(np.int32))
def _find_owned(ids: Ints, mixed: bool, size: int, heirs: int, heir: int, positions: Slots) -> int:
    found = 0
    for i in range(len(ids)):
        positions[found] = i
        found += owner(ids[i], mixed, size, heirs) == heir
    return found


@kernel(reads(ENTRY), np.int64, np.int64, np.int64, np.bool_, np.int64, np.int64, np.int64, writes(np.int32))
def _find_changed(
    entries: Entries,
    start: int,
    stop: int,
    since: int,
    mixed: bool,
    size: int,
    heirs: int,
    heir: int,
    slots: Slots,
) -> tuple[int, int]:
    """Returns how many, and the slot to go on from."""
    found = 0
    for slot in range(start, stop):
        entry = entries[slot]
        if entry.changed > since and entry.place != ABSENT:
            if found == len(slots):
                return found, slot
            slots[found] = slot
            found += owner(entry.id, mixed, size, heirs) == heir
    return found, stop
