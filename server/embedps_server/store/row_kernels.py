"""Moving rows and stamping their entries."""

import numpy as np

from embedps._jit import AHEAD, Floats, Ints, Slots, kernel, prefetch_item, prefetch_row, reads, writes
from embedps_server.store.buckets import ABSENT, Entries
from embedps_server.store.directory_kernels import ENTRY


@kernel(reads(np.float32, 2), reads(np.int32), writes(np.float32, 2))
def gather(rows: Floats, slots: Slots, out: Floats) -> None:
    """`out = rows[slots]`, with zeros for negative slots."""
    for i in range(len(slots)):
        prefetch_row(rows, slots[min(i + AHEAD, len(slots) - 1)])
        target = out[i]
        if slots[i] < 0:
            for j in range(len(target)):
                target[j] = 0
        else:
            source = rows[slots[i]]
            for j in range(len(target)):
                target[j] = source[j]


@kernel(writes(np.float32, 2), reads(np.int32), reads(np.float32, 2))
def scatter(rows: Floats, slots: Slots, values: Floats) -> None:
    for i in range(len(slots)):
        prefetch_row(rows, slots[min(i + AHEAD, len(slots) - 1)])
        target, source = rows[slots[i]], values[i]
        for j in range(len(target)):
            target[j] = source[j]


@kernel(writes(ENTRY), writes(np.int32), np.int64, np.int64)
def fence(entries: Entries, slots: Slots, newest: int, clock: int) -> int:
    """Stamp rows as changed, but strike out those gone or born after `newest`. Returns how many are left."""
    left = 0
    for i in range(len(slots)):
        prefetch_item(entries, slots[min(i + 2 * AHEAD, len(slots) - 1)])
        if slots[i] != ABSENT:
            entry = entries[slots[i]]
            if entry.born > newest or entry.place == ABSENT:
                slots[i] = ABSENT
            else:
                entry.changed = clock
                left += 1
    return left


@kernel(reads(ENTRY), np.int64, np.int64, np.int64, np.int64, writes(np.int32))
def scan(entries: Entries, start: int, stop: int, since: int, number: int, slots: Slots) -> tuple[int, int]:
    """Collect slots changed after `since` whose id was there when scan `number` began.

    Returns how many, and the slot to go on from.
    """
    found = 0
    for slot in range(start, stop):
        if found == len(slots):
            return found, slot
        entry = entries[slot]
        slots[found] = slot
        found += (entry.changed > since) & (entry.place != ABSENT) & (entry.scans < number)
    return found, stop


@kernel(reads(np.int64), reads(np.int32), writes(np.int64), writes(np.int64))
def collect_absent(ids: Ints, slots: Slots, positions: Ints, absent: Ints) -> None:
    """Fill `positions` with the indices whose slot is ABSENT, and `absent` with their ids."""
    i = found = 0
    while found < len(positions):
        positions[found] = i
        absent[found] = ids[i]
        found += slots[i] == ABSENT
        i += 1


@kernel(writes(np.float32, 2), reads(np.int64), reads(np.float32, 2))
def accumulate(sums: Floats, where: Ints, values: Floats) -> None:
    for i in range(len(where)):
        prefetch_row(sums, where[min(i + AHEAD, len(where) - 1)])
        target, source = sums[where[i]], values[i]
        for j in range(len(target)):
            target[j] += source[j]
