"""Rows of float32, on which the kernels work in place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.jit import Floats, Ints, Slots
from embedps._core.spec import TableSpec
from embedps_server.store.gradients import Update
from embedps_server.store.index.entries import Entries
from embedps_server.store.rows import row_kernels
from embedps_server.store.rows.initializers import filler
from embedps_server.store.rows.optimizers import fresh_state, stepper


class ExactRows:
    """What one spec does to an array that has, by slot, the words of a row's values and then its state."""

    def __init__(self, spec: TableSpec) -> None:
        self._step = stepper(spec.optimizer)
        self._fresh_state = fresh_state(spec.optimizer)
        self._fill = filler(spec.initializer, spec.seed, spec._width, self._fresh_state)
        self._width = spec._width

    def stored(self, rows: Floats) -> NDArray[Any]:
        """A view of the values, as an image has them."""
        return rows[:, : self._width]

    def read(self, rows: Floats, slots: Slots, out: Floats) -> None:
        row_kernels.gather(rows, 0, slots, out)

    def initialize(self, rows: Floats, slots: Slots, ids: Ints) -> None:
        self._fill(rows, slots, ids)

    def overwrite(self, rows: Floats, slots: Slots, values: Floats) -> None:
        row_kernels.overwrite(rows, slots, values, self._fresh_state)

    def step(
        self, rows: Floats, update: Update, lr: float, keep_finite: bool, entries: Entries, clock: int
    ) -> int:
        """Returns how many updates were left out."""
        undo = np.empty(rows.shape[1] if keep_finite else 0, np.float32)
        return self._step(lr, rows, update.slots, update.gradients, undo)
