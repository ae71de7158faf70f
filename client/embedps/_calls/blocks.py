"""A call's distinct rows where they lie, and one feature's way through them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embedps._calls import batch_kernels
from embedps._calls.inputs import POOLINGS, IdInput
from embedps._core.jit import Floats, Ints, Slots

_NO_SCORES: Floats = np.empty(0, np.float32)
_NO_WINNERS: Slots = np.empty((0, 0), np.int32)
NO_ROWS: Floats = np.empty(0, np.float32)
_LEAST_ALIGNED = 1 << 14


def aligned_floats(count: int) -> Floats:
    """New memory from the start of a cache line, so that no row takes more lines than it must."""
    if count < _LEAST_ALIGNED:
        return np.empty(count, np.float32)
    memory = np.empty(count + 16, np.float32)
    start = -batch_kernels.address(memory) % 64 // 4
    return memory[start : start + count]


class Blocks:
    """The address of every distinct row. Keeps the arrays that hold them alive.

    `counts` is (shards, tables), as in `Routes`. Each array is contiguous float32.
    """

    def __init__(self, arrays: Sequence[Floats], counts: Ints, widths: Ints, by_table: bool = False) -> None:
        """Rows are in the order of the routes: in one array, in one per shard, or in one per table."""
        self._arrays, self._arrangement = arrays, (counts, widths, by_table)
        self.addresses = np.empty(sum(counts.ravel().tolist()), np.int64)
        spans = np.array(
            [(batch_kernels.address(array.reshape(-1)), array.size) for array in arrays], np.int64
        )
        if not batch_kernels.find_addresses(spans, by_table, counts, widths, self.addresses):
            raise ValueError(
                f"expected blocks for {counts.tolist()} rows, got {[each.size for each in arrays]} values"
            )

    def count_as_zeros(self) -> None:
        """For sums in new memory: the first gradient of each row is written, and not added."""
        self.addresses |= batch_kernels.UNWRITTEN

    def add(self, where: Slots, values: Floats) -> None:
        batch_kernels.scatter_add(self.addresses, where, values, np.zeros(values.shape[1], np.float32))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's rows lie elsewhere, so it works its addresses out again."""
        return type(self), (self._arrays, *self._arrangement)


@dataclass(slots=True)
class RoutedFeature:
    """One feature in one lookup."""

    input: IdInput
    # Its table's position in the call, and its ids' span in the call's `where`.
    table: int
    span: slice
    stop_gradient: bool = False
    winners: Slots = field(default_factory=lambda: _NO_WINNERS)

    def _lists(self) -> tuple[Ints | None, Floats, int]:
        given = self.input
        scores = _NO_SCORES if given.scores is None else given.scores
        return given.offsets, scores, POOLINGS.index(given.pooling or "sum")

    def forward(self, rows: Blocks, where: Slots, out: Floats) -> None:
        """Fill `out`, of shape (output rows, width)."""
        if self.input.offsets is None:
            batch_kernels.gather(rows.addresses, where[self.span], out)
            return
        if self.input.pooling == "max":
            self.winners = np.empty(out.shape, np.int32)
        batch_kernels.pool(rows.addresses, where[self.span], *self._lists(), out, self.winners)

    def backward(self, sums: Blocks, where: Slots, gradients: Floats) -> bool:
        """Add to `sums`. Returns whether they stay finite."""
        zeros = np.zeros(gradients.shape[1], np.float32)
        if self.input.offsets is None:
            return batch_kernels.scatter_add(sums.addresses, where[self.span], gradients, zeros)
        return batch_kernels.pool_backward(
            sums.addresses, where[self.span], *self._lists(), gradients, self.winners, zeros
        )

    def score_backward(self, rows: Blocks, where: Slots, gradients: Floats) -> Floats:
        offsets, scores, mode = self._lists()
        out = np.empty(len(scores), np.float32)
        batch_kernels.score_backward(
            rows.addresses, where[self.span], offsets, mode, gradients, self.winners, out
        )
        return out
