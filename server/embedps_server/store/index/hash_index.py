"""A set of ids with a slot each."""

import numpy as np

from embedps._core.jit import AHEAD, Ints, Slots, kernel, prefetch_item, reads, writes
from embedps_server.store.arrays import lazy_zeros
from embedps_server.store.index.buckets import (
    BUCKET,
    LANES,
    Buckets,
    add,
    discard,
    guess,
    hashed,
    prefetch_home,
    search,
)
from embedps_server.store.index.entries import ABSENT, ENTRY, Entries

# Shares of the lanes in use. Beyond half, more and more buckets overflow.
_MAX_LOAD, _LOAD_AFTER_GROWTH, _LOAD_WHEN_FULL = 0.6, 0.3, 0.5
_NO_SLOTS: Slots = np.empty(0, np.int32)


class HashIndex:
    """Call `make_room` before `insert`. Nothing else allocates much, and nothing else can fail."""

    def __init__(self, entries: Entries, seed: int) -> None:
        self.entries, self._seed = entries, seed
        self.buckets = lazy_zeros((1,), BUCKET)
        self.size = 0
        # Slots from here on have never been used. The free ones below it form a list.
        self.top = 0
        self._first_free = ABSENT
        # The list's first slots, last to first, so that they can be fetched ahead. Only a hint.
        self._just_freed = _NO_SLOTS

    @property
    def bytes(self) -> int:
        return self.top * ENTRY.itemsize + self.buckets.nbytes

    def make_room(self, size: int) -> None:
        if size > _MAX_LOAD * LANES * len(self.buckets):
            self._rehash(min(size / _LOAD_AFTER_GROWTH, len(self.entries) / _LOAD_WHEN_FULL))

    def adopt(self, count: int) -> None:
        """Hold exactly the ids that have been written into the first `count` entries."""
        self.size, self.top, self._first_free = count, count, ABSENT
        self._rehash(count / _LOAD_WHEN_FULL)

    def _rehash(self, lanes: float) -> None:
        buckets = lazy_zeros((int(lanes / LANES) + 1,), BUCKET)
        _add_all(buckets, self.entries[: self.top], self._seed)
        self.buckets = buckets

    def find(self, ids: Ints) -> tuple[Slots, int]:
        """Each id's slot or ABSENT, and how many are absent."""
        slots = np.empty(len(ids), np.int32)
        return slots, _find(self.buckets, self.entries, self._seed, ids, slots)

    def insert(self, ids: Ints, clock: int, scans: int) -> Slots:
        """Give each of `ids`, none of them present, a slot. Its `place` is for the caller to set."""
        slots = np.empty(len(ids), np.int32)
        hint, self._just_freed = self._just_freed, _NO_SLOTS
        self.top, self._first_free = _insert(
            self.buckets, self.entries, self._seed, self.top, self._first_free, hint, ids, clock, scans, slots
        )
        self.size += len(ids)
        return slots

    def remove(self, slots: Slots) -> Ints:
        """Free `slots`, and return the ids that they held."""
        ids = np.empty(len(slots), np.int64)
        self._first_free = _remove(self.buckets, self.entries, self._seed, self._first_free, slots, ids)
        self.size, self._just_freed = self.size - len(slots), slots
        return ids


@kernel(reads(BUCKET), reads(ENTRY), np.int64, reads(np.int64), writes(np.int32))
def _find(buckets: Buckets, entries: Entries, seed: int, ids: Ints, slots: Slots) -> int:
    """There must be an entry."""
    count, absent = len(ids), 0
    # First by tag alone, so that the second pass knows which entries to fetch ahead.
    for i in range(count):
        prefetch_home(buckets, hashed(ids[min(i + 2 * AHEAD, count - 1)], seed))
        slots[i] = guess(buckets, hashed(ids[i], seed))
    for i in range(count):
        prefetch_item(entries, slots[min(i + 4 * AHEAD, count - 1)])
        confirmed = (slots[i] >= 0) & (entries[max(slots[i], 0)].id == ids[i])
        # A sum, so that the only branch is the one that is rarely taken.
        if confirmed + (slots[i] == ABSENT) == 0:
            slots[i] = search(buckets, entries, ids[i], hashed(ids[i], seed))
        absent += slots[i] == ABSENT
    return absent


@kernel(
    writes(BUCKET),
    writes(ENTRY),
    *[np.int64] * 3,
    reads(np.int32),
    reads(np.int64),
    np.int64,
    np.int64,
    writes(np.int32),
)
def _insert(
    buckets: Buckets,
    entries: Entries,
    seed: int,
    top: int,
    first_free: int,
    hint: Slots,
    ids: Ints,
    clock: int,
    scans: int,
    slots: Slots,
) -> tuple[int, int]:
    count = len(ids)
    for i in range(count):
        prefetch_home(buckets, hashed(ids[min(i + 2 * AHEAD, count - 1)], seed))
        if i + AHEAD < len(hint):
            prefetch_item(entries, hint[len(hint) - 1 - i - AHEAD])
        if first_free == ABSENT:
            slot, top = top, top + 1
        else:
            slot, first_free = first_free, entries[first_free].id
        entry = entries[slot]
        entry.id = ids[i]
        entry.born = clock
        entry.changed = clock
        entry.scans = scans
        add(buckets, hashed(ids[i], seed), slot)
        slots[i] = slot
    return top, first_free


@kernel(writes(BUCKET), writes(ENTRY), np.int64, np.int64, reads(np.int32), writes(np.int64))
def _remove(buckets: Buckets, entries: Entries, seed: int, first_free: int, slots: Slots, ids: Ints) -> int:
    count = len(slots)
    for i in range(count):
        prefetch_item(entries, slots[min(i + 2 * AHEAD, count - 1)])
        entry = entries[slots[i]]
        ids[i] = entry.id
        entry.place = ABSENT
        entry.id, first_free = first_free, slots[i]
    for i in range(count):
        prefetch_home(buckets, hashed(ids[min(i + 2 * AHEAD, count - 1)], seed))
        discard(buckets, hashed(ids[i], seed), slots[i])
    return first_free


@kernel(writes(BUCKET), reads(ENTRY), np.int64)
def _add_all(buckets: Buckets, entries: Entries, seed: int) -> None:
    for slot in range(len(entries)):
        prefetch_home(buckets, hashed(entries[min(slot + 2 * AHEAD, len(entries) - 1)].id, seed))
        if entries[slot].place != ABSENT:
            add(buckets, hashed(entries[slot].id, seed), slot)
