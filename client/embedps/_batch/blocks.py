"""A call's distinct rows where they lie, and one feature's way through them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embedps._batch import row_kernels
from embedps._batch.inputs import POOLINGS, IdInput
from embedps._jit import Floats, Ints, Slots

_NO_SCORES: Floats = np.empty(0, np.float32)
_NO_WINNERS: Slots = np.empty((0, 0), np.int32)
NO_ROWS: Floats = np.empty(0, np.float32)


class Blocks:
    """The address of every distinct row. Keeps the arrays that hold them alive.

    `counts` is (shards, tables), as in `Routes`. Each array is contiguous float32.
    """

    def __init__(self, arrays: Sequence[Floats], counts: Ints, widths: Ints, by_table: bool = False) -> None:
        """There is one array per shard with its tables' rows in turn, or else one per table."""
        sizes = [array.size for array in arrays]
        expected = counts.sum(axis=0) * widths if by_table else counts @ widths
        if sizes != expected.tolist():
            raise ValueError(f"expected blocks of {expected.tolist()} values, got {sizes}")
        self._arrays, self._layout = arrays, (counts, widths, by_table)
        self.addresses = np.empty(counts.sum(), np.int64)
        bases = np.array([array.ctypes.data for array in arrays], np.int64)
        row_kernels.lay_out(bases, by_table, counts, widths, self.addresses)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's rows lie elsewhere, so it works its addresses out again."""
        return type(self), (self._arrays, *self._layout)


@dataclass(slots=True)
class Use:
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
            row_kernels.gather(rows.addresses, where[self.span], out)
            return
        if self.input.pooling == "max":
            self.winners = np.empty(out.shape, np.int32)
        row_kernels.pool(rows.addresses, where[self.span], *self._lists(), out, self.winners)

    def backward(self, sums: Blocks, where: Slots, gradients: Floats) -> None:
        if self.input.offsets is None:
            row_kernels.scatter_add(sums.addresses, where[self.span], gradients)
        else:
            row_kernels.pool_backward(
                sums.addresses, where[self.span], *self._lists(), gradients, self.winners
            )

    def score_backward(self, rows: Blocks, where: Slots, gradients: Floats) -> Floats:
        offsets, scores, mode = self._lists()
        out = np.empty(len(scores), np.float32)
        row_kernels.score_backward(
            rows.addresses, where[self.span], offsets, mode, gradients, self.winners, out
        )
        return out
