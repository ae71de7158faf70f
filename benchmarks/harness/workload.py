"""The batches that contenders train on, and the rows that Adagrad must make of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

LEARNING_RATE = 0.05
EPSILON = 1e-10
ZIPF_EXPONENT = 1.05


@dataclass(frozen=True)
class Workload:
    """The defaults are the reference step. Each feature draws from a vocabulary of its own."""

    samples: int = 4096
    features: int = 26
    vocabulary: int = 1_000_000
    dim: int = 32
    capacity: int = 2_097_152

    def batch(self, step: int) -> Ids:
        """Ids of shape (samples, features): new at every step, the same for every contender."""
        return scramble(self.numbers(step))

    def numbers(self, step: int) -> Ids:
        """That batch before it is scrambled."""
        return _numbers(self.samples, self.features, self.vocabulary, step)

    def resident_batch(self, step: int, rows: int) -> Ids:
        """That batch, repeats and all, spread evenly over the ids `numbered_ids(0, rows)`."""
        return scramble(self.batch(step) % rows)

    def gradients(self) -> Floats:
        """One gradient per id, of shape (samples, features, dim). Every step pushes these."""
        return np.random.default_rng(0).standard_normal((self.samples, self.features, self.dim), np.float32)


def scramble(numbers: Ids) -> Ids:
    """Spreads numbers one to one over all of int64."""
    bits = numbers.astype(np.uint64) * np.uint64(0xD6E8FEB86659FD93)
    bits ^= bits >> np.uint64(32)
    return (bits * np.uint64(0xCA5A826395121157)).view(np.int64)


def numbered_ids(start: int, stop: int) -> Ids:
    return scramble(np.arange(start, stop))


class MappedBatches:
    """A workload's batches for a table that cannot evict: ids take rows in order of first appearance.

    Once all rows are taken, that starts again at the first, so the table is as large as ours.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload, self._taken, self._steps = workload, 0, 0
        self._row_of = np.full(workload.features * workload.vocabulary, -1, np.int32)

    def rows(self, step: int) -> Ids:
        while self._steps <= step:
            numbers = self._workload.numbers(self._steps).ravel()
            new = numbers[self._row_of[numbers] < 0]
            new = new[np.sort(np.unique(new, return_index=True)[1])]
            self._row_of[new] = (self._taken + np.arange(len(new))) % self._workload.capacity
            self._taken, self._steps = self._taken + len(new), self._steps + 1
        return self._row_of[self._workload.numbers(step)].astype(np.int64)

    def ids(self, step: int) -> Ids:
        """For a hash table."""
        return scramble(self.rows(step))


def adagrad_movement(ids: Ids, batches: Sequence[Ids], gradients: Floats) -> NDArray[np.float64]:
    """How far training on the batches moves the rows of these sorted, distinct ids."""
    flat = gradients.reshape(-1, gradients.shape[-1])
    moved, squares = np.zeros((2, len(ids), flat.shape[1]))
    for batch in batches:
        wanted = np.isin(batch.ravel(), ids)
        summed = np.zeros_like(moved)
        np.add.at(summed, np.searchsorted(ids, batch.ravel()[wanted]), flat[wanted])
        squares += summed**2
        moved -= LEARNING_RATE * summed / (np.sqrt(squares) + EPSILON)
    return moved


@lru_cache(maxsize=128)
def _numbers(samples: int, features: int, vocabulary: int, step: int) -> Ids:
    ranks = np.searchsorted(
        _zipf_cdf(vocabulary), np.random.default_rng([1, step]).random((samples, features))
    )
    return ranks + np.arange(features) * vocabulary


@cache
def _zipf_cdf(vocabulary: int) -> NDArray[np.float64]:
    cumulative = np.cumsum(np.arange(1, vocabulary + 1) ** -ZIPF_EXPONENT)
    return cumulative / cumulative[-1]
