"""The hash from id to slot, and the LRU queue.

A bucket is 0 or `tag << 32 | slot + 1`, where the tag is 32 bits of the id's hash. The tag also fixes
the bucket's home, so growing and deleting never look at ids. Probing is linear, and a deletion shifts
its followers back: there are no tombstones to slow a shard that evicts for ever.

The queue lists slots from least to most recently used. Using a slot blanks its old place and appends it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._jit import AHEAD, Ints, Slots, inline, kernel, mix64, prefetch_item, reads, writes

ENTRY = np.dtype(
    [
        ("id", np.int64),  # In a free slot: the next free slot.
        ("born", np.int64),  # The clock when the row was last created or overwritten.
        ("changed", np.int64),  # The clock when it last changed at all.
        ("place", np.int32),  # Its index in the queue; ABSENT in a free slot.
        ("scans", np.uint32),  # Exports begun before the id took this slot.
    ]
)
ABSENT = -1
# The fields of `marks`.
HEAD, TAIL, TOP, FREE = range(4)

Buckets = NDArray[np.uint64]
# An array of ENTRY, whose fields kernels read as attributes.
Entries = Any

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_STRUCTURE = (writes(np.uint64), writes(ENTRY), writes(np.int32), writes(np.int64))


@inline
def _tag(id_: int) -> np.uint64:
    # The low half, since the high half chose the shard and varies little within one.
    return mix64(id_) & _LOW


@inline
def _home(buckets: Buckets, tag: np.uint64) -> np.int64:
    return np.int64(tag * np.uint64(len(buckets)) >> _HALF)


@inline
def _next(buckets: Buckets, at: int) -> int:
    return 0 if at + 1 == len(buckets) else at + 1


@inline
def _slot(bucket: np.uint64) -> np.int64:
    return np.int64(bucket & _LOW) - 1


@inline
def _store(buckets: Buckets, bucket: np.uint64) -> None:
    at = _home(buckets, bucket >> _HALF)
    while buckets[at]:
        at = _next(buckets, at)
    buckets[at] = bucket


@inline
def _probe(buckets: Buckets, at: int, tag: np.uint64) -> int:
    """The first bucket from `at` that is empty or has this tag."""
    while buckets[at] and buckets[at] >> _HALF != tag:
        at = _next(buckets, at)
    return at


@kernel(reads(np.uint64), reads(ENTRY), reads(np.int64), writes(np.int32))
def find(buckets: Buckets, entries: Entries, ids: Ints, slots: Slots) -> int:
    """Fill `slots`, with ABSENT for unknown ids, and return how many those are."""
    count, absent = len(ids), 0
    # First by tag alone, so that the second pass knows which entries to fetch ahead.
    for i in range(count):
        prefetch_item(buckets, _home(buckets, _tag(ids[min(i + 2 * AHEAD, count - 1)])))
        tag = _tag(ids[i])
        slots[i] = _slot(buckets[_probe(buckets, _home(buckets, tag), tag)])
    for i in range(count):
        prefetch_item(entries, slots[min(i + 2 * AHEAD, count - 1)])
        if slots[i] != ABSENT and entries[slots[i]].id != ids[i]:
            tag = _tag(ids[i])
            at = _probe(buckets, _home(buckets, tag), tag)
            while buckets[at] and entries[_slot(buckets[at])].id != ids[i]:
                at = _probe(buckets, _next(buckets, at), tag)
            slots[i] = _slot(buckets[at])
        absent += slots[i] == ABSENT
    return absent


@kernel(writes(ENTRY), writes(np.int32), writes(np.int64), reads(np.int32))
def refresh(entries: Entries, queue: Slots, marks: Ints, slots: Slots) -> None:
    """Make the present ones of `slots` the most recent, in order."""
    count, tail = len(slots), marks[TAIL]
    for i in range(count):
        prefetch_item(entries, slots[min(i + 2 * AHEAD, count - 1)])
        if slots[i] != ABSENT:
            entry = entries[slots[i]]
            queue[entry.place] = ABSENT
            queue[tail] = slots[i]
            entry.place = tail
            tail += 1
    marks[TAIL] = tail


@kernel(reads(np.int32), writes(np.int64), writes(np.int32))
def pop_oldest(queue: Slots, marks: Ints, slots: Slots) -> None:
    head, taken = marks[HEAD], 0
    while taken < len(slots):
        slots[taken] = queue[head]
        taken += queue[head] != ABSENT
        head += 1
    marks[HEAD] = head


@kernel(*_STRUCTURE, reads(np.int32), writes(np.int64))
def remove(buckets: Buckets, entries: Entries, queue: Slots, marks: Ints, slots: Slots, ids: Ints) -> None:
    """Free `slots`, and fill `ids` with what they held."""
    count = len(slots)
    for i in range(count):
        prefetch_item(entries, slots[min(i + 2 * AHEAD, count - 1)])
        entry = entries[slots[i]]
        ids[i] = entry.id
        queue[entry.place] = ABSENT
        entry.place = ABSENT
        entry.id = marks[FREE]
        marks[FREE] = slots[i]
    for i in range(count):
        prefetch_item(buckets, _home(buckets, _tag(ids[min(i + AHEAD, count - 1)])))
        hole = _home(buckets, _tag(ids[i]))
        while _slot(buckets[hole]) != slots[i]:
            hole = _next(buckets, hole)
        at = _next(buckets, hole)
        while buckets[at]:
            home = _home(buckets, buckets[at] >> _HALF)
            # A bucket moves back unless its home lies after the hole, going round from hole to it.
            stays = (home > hole) + (home <= at) + (at < hole) == 2
            buckets[hole] = buckets[at]
            hole = hole if stays else at
            at = _next(buckets, at)
        buckets[hole] = 0


@kernel(*_STRUCTURE, reads(np.int64), np.int64, np.int64, writes(np.int32))
def insert(
    buckets: Buckets,
    entries: Entries,
    queue: Slots,
    marks: Ints,
    ids: Ints,
    clock: int,
    scans: int,
    slots: Slots,
) -> None:
    """Give each of `ids`, none of them present, a slot as the most recent."""
    count = len(ids)
    for i in range(count):
        prefetch_item(buckets, _home(buckets, _tag(ids[min(i + AHEAD, count - 1)])))
        if marks[FREE] == ABSENT:
            slot = marks[TOP]
            marks[TOP] += 1
        else:
            slot = marks[FREE]
            marks[FREE] = entries[slot].id
        entry = entries[slot]
        entry.id = ids[i]
        entry.born = clock
        entry.changed = clock
        entry.scans = scans
        entry.place = marks[TAIL]
        queue[marks[TAIL]] = slot
        marks[TAIL] += 1
        _store(buckets, _tag(ids[i]) << _HALF | np.uint64(slot + 1))
        slots[i] = slot


@kernel(reads(np.uint64), writes(np.uint64))
def rehash(old: Buckets, new: Buckets) -> None:
    for i in range(len(old)):
        if old[i]:
            _store(new, old[i])


@kernel(writes(ENTRY), reads(np.int32), writes(np.int64), writes(np.int32))
def compact(entries: Entries, queue: Slots, marks: Ints, into: Slots) -> None:
    """Move the queue, without its blanks, to the start of `into`, which may be the queue itself."""
    kept = 0
    for i in range(marks[HEAD], marks[TAIL]):
        slot = queue[i]
        into[kept] = slot
        kept += slot != ABSENT
    for i in range(kept):
        prefetch_item(entries, into[min(i + 2 * AHEAD, kept - 1)])
        entries[into[i]].place = i
    marks[HEAD] = 0
    marks[TAIL] = kept
