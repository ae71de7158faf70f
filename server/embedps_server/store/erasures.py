"""The ids that a table most recently lost, for delta exports."""

from collections import deque

import numpy as np

from embedps._core.jit import Ints
from embedps_server.store.arrays import addressable, lazy_zeros
from embedps_server.store.slot_reader import Block

_COPY_IDS = 1 << 20


class Erasures:
    """A ring. Erasures are numbered from 0, and it holds those from `oldest` up to `total`."""

    def __init__(self, limit: int) -> None:
        self._ring = lazy_zeros((addressable(limit, 16),), np.int64)
        self.readers: list[ErasureReader] = []
        self.start_at(0)

    def start_at(self, total: int) -> None:
        self.oldest = self.total = self._first = total

    @property
    def bytes(self) -> int:
        return 8 * (self.total - self.oldest)

    def growth(self, count: int) -> int:
        return min(8 * count, self._ring.nbytes - self.bytes)

    def record(self, ids: Ints) -> None:
        size = len(self._ring)
        oldest = max(self.oldest, self.total + len(ids) - size)
        for reader in self.readers:
            reader.before_forgetting(oldest)
        self.oldest, self.total = oldest, self.total + len(ids)
        kept = ids[max(len(ids) - size, 0) :]
        if len(kept):
            start = (self.total - len(kept) - self._first) % size
            before_end = min(len(kept), size - start)
            self._ring[start : start + before_end] = kept[:before_end]
            self._ring[: len(kept) - before_end] = kept[before_end:]

    def read(self, start: int, stop: int) -> Ints:
        return self._ring.take(np.arange(start - self._first, stop - self._first) % max(len(self._ring), 1))

    def take_over(self, other: "Erasures") -> None:
        """Hold as many of its latest erasures as there is room for."""
        self.start_at(max(other.oldest, other.total - len(self._ring)))
        for start in range(self.total, other.total, _COPY_IDS):
            self.record(other.read(start, min(start + _COPY_IDS, other.total)))


class ErasureReader:
    """Reads the erasures of one instant, oldest first, as a `SlotReader` reads slots."""

    def __init__(self, erasures: Erasures, column: str) -> None:
        self._erasures, self._column = erasures, column
        self._next, self._stop = erasures.oldest, erasures.total
        self._aside: deque[Ints] = deque()
        self.bytes_aside = 0
        self.failure = ""

    @property
    def finished(self) -> bool:
        return self._next == self._stop and not self._aside

    def _read(self, stop: int) -> Ints:
        start, self._next = self._next, min(stop, self._stop)
        return self._erasures.read(start, self._next)

    def before_forgetting(self, oldest: int) -> None:
        if self._next < min(oldest, self._stop):
            try:
                self._aside.append(self._read(oldest))
                self.bytes_aside += self._aside[-1].nbytes
            except MemoryError:
                self.failure = "memory ran out"

    def next_blocks(self, most_bytes: int) -> list[Block]:
        pieces = []
        while self._aside and most_bytes > 0:
            pieces.append(self._aside.popleft())
            most_bytes -= pieces[-1].nbytes
            self.bytes_aside -= pieces[-1].nbytes
        if most_bytes > 0:
            pieces.append(self._read(self._next + max(most_bytes // 8, 1)))
        return [{self._column: ids} for ids in pieces]
