"""The ids that a table most recently lost, for delta exports."""

import numpy as np

from embedps._jit import Ints
from embedps_server.store.arrays import reservable, reserve


class Erasures:
    """A ring. Erasures are numbered from 0, and it holds those from `oldest` up to `total`."""

    def __init__(self, limit: int, total: int = 0) -> None:
        self._ring = reserve((reservable(limit, 16),), np.int64)
        self.oldest = self.total = self._first = total

    @property
    def bytes(self) -> int:
        return 8 * (self.total - self.oldest)

    def record(self, ids: Ints) -> None:
        size = len(self._ring)
        self.total += len(ids)
        self.oldest = max(self.oldest, self.total - size)
        kept = ids[max(len(ids) - size, 0) :]
        if len(kept):
            start = (self.total - len(kept) - self._first) % size
            before_end = min(len(kept), size - start)
            self._ring[start : start + before_end] = kept[:before_end]
            self._ring[: len(kept) - before_end] = kept[before_end:]

    def read(self, start: int, stop: int) -> Ints:
        return self._ring.take(np.arange(start - self._first, stop - self._first) % max(len(self._ring), 1))

    def resized(self, limit: int) -> "Erasures":
        if reservable(limit, 16) == len(self._ring):
            return self
        other = Erasures(limit, self.oldest)
        other.record(self.read(self.oldest, self.total))
        return other
