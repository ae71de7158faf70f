"""How many of each feature's ids had no row, from the shards' word on the distinct ones."""

from dataclasses import dataclass

import numpy as np

from embedps._core.jit import Bytes, Slots, kernel, reads


@dataclass(frozen=True)
class FeatureStats:
    """Each time that an id came counts, and padding does not. `misses` had no row when their lookup began."""

    ids: int = 0
    misses: int = 0


class Tally:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._counts = np.zeros(2, np.int64)

    def stats(self) -> FeatureStats:
        return FeatureStats(*self._counts.tolist())

    def add(self, absent: Bytes, where: Slots) -> None:
        """`absent` has a 0 or 1 for each distinct id, and a last 0 for padding."""
        # No Python runs within it, so threads cannot lose each other's counts.
        np.add(self._counts, _count(absent, where), out=self._counts)


@kernel(reads(np.uint8), reads(np.int32))
def _count(absent: Bytes, where: Slots) -> tuple[int, int]:
    ids = misses = 0
    for i in range(len(where)):
        ids += where[i] >= 0
        misses += absent[where[i]]
    return ids, misses
