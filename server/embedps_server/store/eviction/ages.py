"""How long ago each row of a table with a `ttl` was last used. Time passes only when a record says so."""

from typing import Any

import numpy as np

from embedps._core.jit import AHEAD, Ints, Slots, kernel, prefetch_item, reads, writes
from embedps_server.store.arrays import lazy_zeros
from embedps_server.store.index.entries import ABSENT
from embedps_server.store.slot_reader import Take

TICKS_PER_SECOND = 1_000_000


class Ages:
    """In ticks. They never rise along the order of use, so the rows that expire are the queue's first."""

    bytes_per_slot = 8

    def __init__(self, slots: int) -> None:
        self._used_at: Ints = lazy_zeros((max(slots, 1),), np.int64)
        self.now = 0

    def reader(self) -> Take:
        """Gives slots' ages as of now."""
        used_at, now = self._used_at, self.now
        return lambda slots: now - used_at[slots]

    def set(self, slots: Any, ages: Ints) -> None:
        self._used_at[slots] = self.now - ages

    def used(self, slots: Slots) -> None:
        """`slots` may hold ABSENT."""
        _stamp(self._used_at, self.now, slots)


@kernel(writes(np.int64), np.int64, reads(np.int32))
def _stamp(used_at: Ints, now: int, slots: Slots) -> None:
    for i in range(len(slots)):
        prefetch_item(used_at, slots[min(i + 4 * AHEAD, len(slots) - 1)])
        if slots[i] != ABSENT:
            used_at[slots[i]] = now
