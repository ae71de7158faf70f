"""Moving rows and stamping their entries."""

import numpy as np

from embedps._core.jit import (
    AHEAD,
    Floats,
    Ints,
    Slots,
    address_of,
    inline_by_width,
    kernel,
    prefetch_item,
    prefetch_row,
    prefetch_span,
    reads,
    writes,
)
from embedps._core.lanes import row_at
from embedps._core.row_loops import add_row, copy_row, fill_row
from embedps_server.store.index.entries import ABSENT, ENTRY, Entries


@inline_by_width
def _gather_loop(width: int, start: int, stride: int, slots: Slots, out: Floats) -> None:
    for i in range(len(slots)):
        prefetch_span(start + slots[min(i + AHEAD, len(slots) - 1)] * stride, 4 * width)
        target = row_at(address_of(out) + 4 * width * i, width)
        if slots[i] < 0:
            fill_row(np.float32(0), target)
        else:
            copy_row(row_at(start + slots[i] * stride, width), target)


@kernel(reads(np.float32, 2), np.int64, reads(np.int32), writes(np.float32, 2))
def gather(rows: Floats, first: int, slots: Slots, out: Floats) -> None:
    """`out = rows[slots, first:]`, as far as `out` is wide, with zeros for negative slots."""
    _gather_loop(out.shape[1], address_of(rows) + 4 * first, 4 * rows.shape[1], slots, out)


@kernel(writes(np.float32, 2), reads(np.int32), reads(np.float32, 2), np.float32)
def overwrite(rows: Floats, slots: Slots, values: Floats, fresh_state: float) -> None:
    width = values.shape[1]
    for i in range(len(slots)):
        prefetch_row(rows, slots[min(i + AHEAD, len(slots) - 1)])
        copy_row(values[i], rows[slots[i]][:width])
        fill_row(fresh_state, rows[slots[i]][width:])


@kernel(writes(np.float32, 2), reads(np.int32), reads(np.int32))
def relocate(rows: Floats, sources: Slots, targets: Slots) -> None:
    for i in range(len(sources)):
        copy_row(rows[sources[i]], rows[targets[i]])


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
        add_row(values[i], sums[where[i]])
