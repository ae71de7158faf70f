"""A directory's loops over its hash, its entries and its LRU queue.

The queue lists slots from least to most recently used. Using a slot blanks its old place and appends it.
"""

import numpy as np

from embedps._jit import AHEAD, Ints, Slots, kernel, prefetch_item, reads, writes
from embedps_server.store.buckets import (
    ABSENT,
    BUCKET,
    Buckets,
    Entries,
    add,
    discard,
    guess,
    prefetch_home,
    search,
)

ENTRY = np.dtype(
    [
        ("id", np.int64),  # In a free slot: the next free slot.
        ("born", np.int64),  # The clock when the row was last created or overwritten.
        ("changed", np.int64),  # The clock when it last changed at all.
        ("place", np.int32),  # Its index in the queue; ABSENT in a free slot.
        ("scans", np.uint32),  # Exports begun before the id took this slot.
    ]
)
# The fields of `marks`.
HEAD, TAIL, TOP, FREE = range(4)

_STRUCTURE = (writes(BUCKET), writes(ENTRY), writes(np.int32), writes(np.int64))


@kernel(reads(BUCKET), reads(ENTRY), reads(np.int64), writes(np.int32))
def find(buckets: Buckets, entries: Entries, ids: Ints, slots: Slots) -> int:
    """Fill `slots`, with ABSENT for unknown ids, and return how many those are. There must be an entry."""
    count, absent = len(ids), 0
    # First by tag alone, so that the second pass knows which entries to fetch ahead.
    for i in range(count):
        prefetch_home(buckets, ids[min(i + 2 * AHEAD, count - 1)])
        slots[i] = guess(buckets, ids[i])
    for i in range(count):
        prefetch_item(entries, slots[min(i + 4 * AHEAD, count - 1)])
        confirmed = (slots[i] >= 0) & (entries[max(slots[i], 0)].id == ids[i])
        # A sum, so that the only branch is the one that is rarely taken.
        if confirmed + (slots[i] == ABSENT) == 0:
            slots[i] = search(buckets, entries, ids[i])
        absent += slots[i] == ABSENT
    return absent


@kernel(writes(ENTRY), writes(np.int32), writes(np.int64), reads(np.int32))
def refresh(entries: Entries, queue: Slots, marks: Ints, slots: Slots) -> None:
    """Make the present ones of `slots` the most recent, in order."""
    start = tail = marks[TAIL]
    for i in range(len(slots)):
        queue[tail] = slots[i]
        tail += slots[i] != ABSENT
    for place in range(start, tail):
        prefetch_item(entries, queue[min(place + 4 * AHEAD, tail - 1)])
        prefetch_item(queue, entries[queue[min(place + 2 * AHEAD, tail - 1)]].place)
        entry = entries[queue[place]]
        queue[entry.place] = ABSENT
        entry.place = place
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
        prefetch_home(buckets, ids[min(i + 2 * AHEAD, count - 1)])
        discard(buckets, ids[i], slots[i])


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
        prefetch_home(buckets, ids[min(i + 2 * AHEAD, count - 1)])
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
        add(buckets, ids[i], slot)
        slots[i] = slot


@kernel(reads(ENTRY), writes(BUCKET))
def rehash(entries: Entries, buckets: Buckets) -> None:
    for slot in range(len(entries)):
        prefetch_home(buckets, entries[min(slot + 2 * AHEAD, len(entries) - 1)].id)
        if entries[slot].place != ABSENT:
            add(buckets, entries[slot].id, slot)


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
