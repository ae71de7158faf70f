"""A set of ids with a slot each, in exact LRU order."""

import numpy as np

from embedps._jit import Ints, Slots
from embedps_server.store import directory_kernels as kernels
from embedps_server.store.arrays import enlarged, reserve
from embedps_server.store.buckets import ABSENT, BUCKET, LANES
from embedps_server.store.directory_kernels import ENTRY, TAIL, TOP

# Places in a queue of twice this length still fit 32 bits.
MAX_SLOTS = 1 << 29
# Shares of the hash's lanes in use. Beyond half, more and more buckets overflow.
_MAX_LOAD, _LOAD_AFTER_GROWTH, _LOAD_WHEN_FULL = 0.6, 0.3, 0.5


class Directory:
    """An id keeps its slot until it is removed. Slots are an accident of history: nothing shows them.

    Call `make_room` before a change. It is the only step that allocates much, and the only one that can
    fail; it changes nothing that can be observed.
    """

    def __init__(self, slots: int) -> None:
        self.size = 0
        self.entries = reserve((max(slots, 1),), ENTRY)
        self._buckets = reserve((1,), BUCKET)
        self._queue = reserve((8,), np.int32)
        self._marks = np.array([0, 0, 0, ABSENT], np.int64)

    @property
    def top(self) -> int:
        """Slots from here on have never been used."""
        return int(self._marks[TOP])

    @property
    def bytes(self) -> int:
        return self.top * ENTRY.itemsize + self._buckets.nbytes + self._queue.nbytes

    def allow(self, slots: int) -> None:
        self.entries = enlarged(self.entries, self.top, slots)

    def make_room(self, size: int, uses: int) -> None:
        """Prepare to hold `size` ids, and to refresh or insert `uses` of them."""
        if size > _MAX_LOAD * LANES * len(self._buckets):
            lanes = min(size / _LOAD_AFTER_GROWTH, len(self.entries) / _LOAD_WHEN_FULL)
            buckets = reserve((int(lanes / LANES) + 1,), BUCKET)
            kernels.rehash(self.entries[: self.top], buckets)
            self._buckets = buckets
        if self._marks[TAIL] + uses >= len(self._queue):
            # Half as many spare places as used ones keep the cost of compacting constant per use.
            needed = self.size + uses + 1
            roomy = 2 * len(self._queue) >= 3 * needed
            self._compact(self._queue if roomy else reserve((2 * needed,), np.int32))

    def _compact(self, into: Slots) -> None:
        kernels.compact(self.entries, self._queue, self._marks, into)
        self._queue = into

    def find(self, ids: Ints) -> tuple[Slots, int]:
        """Each id's slot or ABSENT, and how many are absent."""
        slots = np.empty(len(ids), np.int32)
        return slots, kernels.find(self._buckets, self.entries, ids, slots)

    def refresh(self, slots: Slots) -> None:
        kernels.refresh(self.entries, self._queue, self._marks, slots)

    def insert(self, ids: Ints, clock: int, scans: int = 0) -> Slots:
        slots = np.empty(len(ids), np.int32)
        kernels.insert(self._buckets, self.entries, self._queue, self._marks, ids, clock, scans, slots)
        self.size += len(ids)
        return slots

    def remove(self, slots: Slots) -> Ints:
        ids = np.empty(len(slots), np.int64)
        kernels.remove(self._buckets, self.entries, self._queue, self._marks, slots, ids)
        self.size -= len(slots)
        return ids

    def evict(self, count: int) -> Ints:
        """Remove the `count` least recent ids and return them, oldest first."""
        slots = np.empty(count, np.int32)
        kernels.pop_oldest(self._queue, self._marks, slots)
        return self.remove(slots)

    def order(self) -> Slots:
        """Slots from least to most recent. Afterwards each entry's `place` is its rank in that order."""
        self._compact(self._queue)
        return self._queue[: self.size]

    def reorder(self, slots: Slots) -> None:
        """Make `slots`, which are all that are in use, the order."""
        self.order()[:] = slots
        self._compact(self._queue)
