"""Reads a directory's slots as they were at one instant, while they go on changing."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.jit import AHEAD, Slots, kernel, prefetch_item, reads, writes
from embedps_server.store.arrays import lazy_zeros
from embedps_server.store.index.entries import ABSENT, ENTRY, Entries

# Some rows, as an array for each column.
Block = dict[str, NDArray[Any]]
# Copies out what one column has in these slots.
Take = Callable[[Slots], NDArray[Any]]

# A slot's mark is one of these, or else the place that it had at the instant, plus one.
_UNTOUCHED, _READ = 0, -1


class SlotReader:
    """It goes through the slots in order. One that is about to change is read out of turn, and set aside.

    So it holds only what changed since the last `next_blocks`, and never a second copy of the table.
    """

    def __init__(self, entries: Entries, top: int, columns: Mapping[str, Take], order: str) -> None:
        """Blocks have `columns` and one more, named `order`, which grows with recency."""
        self._entries, self._columns, self._order = entries, columns, order
        self._row_bytes = 4 + sum(take(np.zeros(1, np.int32)).nbytes for take in columns.values())
        self._marks = lazy_zeros((top,), np.int32)
        self._next_slot = 0
        self._aside: deque[tuple[int, Block]] = deque()
        self.bytes_aside = 0
        # Why it can no longer tell how the slots were.
        self.failure = ""

    @property
    def finished(self) -> bool:
        return self._next_slot == len(self._marks) and not self._aside

    def before_change(self, slots: Slots) -> None:
        """`slots` may hold ABSENT, and free ones."""
        try:
            size, block = self._read(slots)
            if size:
                self._aside.append((size, block))
                self.bytes_aside += size
        except MemoryError:
            # The change is journalled, and must go ahead.
            self.abandon("memory ran out")

    def after_insert(self, slots: Slots) -> None:
        _skip(self._marks, slots)

    def before_sweep(self, stretch: Slots, start: int) -> None:
        _note_places(self._marks, stretch, start)

    def abandon(self, why: str) -> None:
        self.failure, self._marks, self.bytes_aside = why, self._marks[:0], 0
        self._aside.clear()

    def next_blocks(self, most_bytes: int) -> list[Block]:
        """What was set aside, and then the next slots."""
        blocks = []
        while self._aside and most_bytes > 0:
            size, block = self._aside.popleft()
            blocks.append(block)
            most_bytes -= size
            self.bytes_aside -= size
        if most_bytes > 0:
            stop = min(self._next_slot + max(most_bytes // self._row_bytes, 1), len(self._marks))
            blocks.append(self._read(np.arange(self._next_slot, stop, dtype=np.int32))[1])
            self._next_slot = stop
        return [block for block in blocks if block]

    def _read(self, slots: Slots) -> tuple[int, Block]:
        unread, places = np.empty(len(slots), np.int32), np.empty(len(slots), np.int32)
        count = _claim(self._entries, self._marks, self._next_slot, slots, unread, places)
        if not count:
            return 0, {}
        block = {name: take(unread[:count]) for name, take in self._columns.items()}
        return count * self._row_bytes, block | {self._order: places[:count].copy()}


@kernel(reads(ENTRY), writes(np.int32), np.int64, reads(np.int32), writes(np.int32), writes(np.int32))
def _claim(entries: Entries, marks: Slots, first: int, slots: Slots, unread: Slots, places: Slots) -> int:
    """Mark as read those of `slots` that were in use and are not yet, and list them with their places."""
    # In passes that each know what to fetch ahead, and have no branch that could not be predicted.
    within = wanted = count = 0
    for i in range(len(slots)):
        unread[within] = slots[i]
        within += (first <= slots[i]) & (slots[i] < len(marks))
    for i in range(within):
        prefetch_item(marks, unread[min(i + 4 * AHEAD, within - 1)])
        unread[wanted] = slot = unread[i]
        wanted += marks[slot] != _READ
    for i in range(wanted):
        prefetch_item(entries, unread[min(i + 2 * AHEAD, wanted - 1)])
        slot = unread[i]
        if marks[slot] != _READ and entries[slot].place != ABSENT:
            unread[count] = slot
            places[count] = entries[slot].place if marks[slot] == _UNTOUCHED else marks[slot] - 1
            marks[slot] = _READ
            count += 1
    return count


@kernel(writes(np.int32), reads(np.int32))
def _skip(marks: Slots, slots: Slots) -> None:
    for i in range(len(slots)):
        if slots[i] < len(marks):
            marks[slots[i]] = _READ


@kernel(writes(np.int32), reads(np.int32), np.int64)
def _note_places(marks: Slots, stretch: Slots, start: int) -> None:
    for i in range(len(stretch)):
        prefetch_item(marks, stretch[min(i + 4 * AHEAD, len(stretch) - 1)])
        if 0 <= stretch[i] < len(marks) and marks[stretch[i]] == _UNTOUCHED:
            marks[stretch[i]] = start + i + 1
