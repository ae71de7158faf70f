"""The exact order of use, as a queue of slots. Using a slot blanks its old place and appends it.

A sweep squeezes the blanks out, a little at each call, so that no call waits for the whole queue:

    . . . [head   swept) . . . . . . [unswept          tail) . . .
           already squeezed           oldest first, with blanks

Between sweeps the first stretch is empty. A more recent slot always has the higher place.
"""

from collections.abc import Callable

import numpy as np

from embedps._core.jit import AHEAD, Slots, kernel, prefetch_item, reads, writes
from embedps_server.store.arrays import lazy_zeros, move, release
from embedps_server.store.index.entries import ABSENT, ENTRY, Entries

# A sweep starts at this many places per slot, and passes this many for each one that is appended.
# Together they keep the queue near two places per slot.
_PLACES_BEFORE_SWEEP, _SWEEP_RATE = 1.75, 8
_LEAST_SWEEP = 4096
# Reserved, so that a call with as many ids as there are slots always fits.
_PLACES_PER_SLOT = 3
BYTES_PER_SLOT = 8


def new_places(slots: int) -> Slots:
    return lazy_zeros((_PLACES_PER_SLOT * slots + 1,), np.int32)


class RecencyQueue:
    """Each slot's place is in its entry. Call `make_room` before `refresh` or `append`."""

    def __init__(self, slots: int) -> None:
        self._places = new_places(slots)
        self._head = self._swept = self._unswept = self._tail = 0
        self._sweeping = False
        # A policy's: a place that keeps its position among the slots.
        self._mark = 0

    def make_room(self, entries: Entries, size: int, uses: int, moving: Callable[[Slots, int], None]) -> None:
        """`moving` is shown each stretch of the queue, and where it starts, before its places change."""
        if self._sweeping or self._tail > _PLACES_BEFORE_SWEEP * size + _LEAST_SWEEP:
            self._sweep(entries, max(_SWEEP_RATE * uses, _LEAST_SWEEP), moving)
        while self._tail + uses >= len(self._places):
            self._sweep(entries, self._tail, moving)

    def _sweep(self, entries: Entries, count: int, moving: Callable[[Slots, int], None]) -> None:
        start, stop = self._unswept, min(self._unswept + count, self._tail)
        moving(self._places[start:stop], start)
        if self._swept <= self._mark <= stop:
            self._mark = self._swept + int(
                np.count_nonzero(self._places[start : max(self._mark, start)] != ABSENT)
            )
        self._swept, self._unswept = _squeeze(entries, self._places, start, stop, self._swept), stop
        self._sweeping = stop < self._tail
        if not self._sweeping:
            self._head, self._swept, self._unswept, self._tail = 0, 0, self._head, self._swept

    def refresh(self, entries: Entries, slots: Slots) -> None:
        """Make those of `slots` that are not ABSENT the most recent, in order."""
        self._tail = _refresh(entries, self._places, self._tail, slots)

    def append(self, entries: Entries, slots: Slots) -> None:
        self._tail = _append(entries, self._places, self._tail, slots)

    def drop(self, entries: Entries, slots: Slots) -> None:
        _drop(entries, self._places, slots)

    def pop_oldest(self, count: int) -> Slots:
        slots = np.empty(count, np.int32)
        self._head, taken = _pop(self._places, self._head, self._swept, slots)
        self._unswept, _ = _pop(self._places, self._unswept, self._tail, slots[taken:])
        return slots

    def oldest(self, count: int) -> Slots:
        """Up to so many, which stay."""
        self._head = _skip_blanks(self._places, self._head, self._swept)
        self._unswept = _skip_blanks(self._places, self._unswept, self._tail)
        return self._read_from(0, count)[0]

    def _read_from(self, place: int, count: int) -> tuple[Slots, int]:
        """And the place after them."""
        slots = np.empty(count, np.int32)
        place, taken = _pop(self._places, max(place, self._head), self._swept, slots)
        if taken < count:
            place, more = _pop(self._places, max(place, self._unswept), self._tail, slots[taken:])
            taken += more
        return slots[:taken], place

    def newest(self, count: int) -> Slots:
        """Most recent first. There must be so many."""
        reach = 2 * count
        while len(found := self._read_from(max(self._tail - reach, 0), reach)[0]) < count:
            reach *= 2
        return found[::-1][:count]

    def set_mark(self, entries: Entries, slots: Slots) -> None:
        """Before the first of these, or at the end if there is none."""
        self._mark = int(entries["place"][slots[0]]) if len(slots) else self._tail

    def advance_mark(self, count: int) -> Slots:
        """Past so many slots, which it returns."""
        slots, self._mark = self._read_from(self._mark, count)
        return slots

    def order(self) -> Slots:
        """Slots from least to most recent, in an array of their own."""
        stretches = (self._places[self._head : self._swept], self._places[self._unswept : self._tail])
        return np.concatenate([stretch[stretch != ABSENT] for stretch in stretches])

    def adopt(self, entries: Entries, order: Slots) -> None:
        """Hold exactly these slots, least recent first, and take no more room than `entries` can need."""
        release(self._places)
        self._places = self._places[: _PLACES_PER_SLOT * len(entries) + 1]
        self._head = self._swept = self._unswept = self._tail = 0
        self._sweeping = False
        self.append(entries, order)

    def move_to(self, places: Slots) -> None:
        """Go on in a longer array, from `new_places`."""
        move(self._places, places, self._tail)
        self._places = places


@kernel(writes(ENTRY), writes(np.int32), np.int64, reads(np.int32))
def _refresh(entries: Entries, queue: Slots, tail: int, slots: Slots) -> int:
    start = tail
    for i in range(len(slots)):
        queue[tail] = slots[i]
        tail += slots[i] != ABSENT
    for place in range(start, tail):
        prefetch_item(entries, queue[min(place + 4 * AHEAD, tail - 1)])
        prefetch_item(queue, entries[queue[min(place + 2 * AHEAD, tail - 1)]].place)
        entry = entries[queue[place]]
        queue[entry.place] = ABSENT
        entry.place = place
    return tail


@kernel(writes(ENTRY), writes(np.int32), np.int64, reads(np.int32))
def _append(entries: Entries, queue: Slots, tail: int, slots: Slots) -> int:
    for i in range(len(slots)):
        prefetch_item(entries, slots[min(i + 2 * AHEAD, len(slots) - 1)])
        entries[slots[i]].place = tail + i
        queue[tail + i] = slots[i]
    return tail + len(slots)


@kernel(reads(ENTRY), writes(np.int32), reads(np.int32))
def _drop(entries: Entries, queue: Slots, slots: Slots) -> None:
    for i in range(len(slots)):
        prefetch_item(entries, slots[min(i + 4 * AHEAD, len(slots) - 1)])
        prefetch_item(queue, entries[slots[min(i + 2 * AHEAD, len(slots) - 1)]].place)
        queue[entries[slots[i]].place] = ABSENT


@kernel(reads(np.int32), np.int64, np.int64)
def _skip_blanks(queue: Slots, start: int, stop: int) -> int:
    while start < stop and queue[start] == ABSENT:
        start += 1
    return start


@kernel(reads(np.int32), np.int64, np.int64, writes(np.int32))
def _pop(queue: Slots, start: int, stop: int, slots: Slots) -> tuple[int, int]:
    """Fill `slots` from this stretch. Returns where it now starts, and how many it gave."""
    taken = 0
    while taken < len(slots) and start < stop:
        slots[taken] = queue[start]
        taken += queue[start] != ABSENT
        start += 1
    return start, taken


@kernel(writes(ENTRY), writes(np.int32), np.int64, np.int64, np.int64)
def _squeeze(entries: Entries, queue: Slots, start: int, stop: int, target: int) -> int:
    """Move this stretch, without its blanks, down to `target`. Returns where it then ends."""
    end = target
    for i in range(start, stop):
        slot = queue[i]
        queue[end] = slot
        end += slot != ABSENT
    for place in range(target, end):
        prefetch_item(entries, queue[min(place + 2 * AHEAD, end - 1)])
        entries[queue[place]].place = place
    return end
