"""Rows whose values have 16 bits. The kernels work on a few at a time, widened into scratch.

New rows round to the nearest. Updates round at random, or small ones would never add up; the noise is a pure
function of the seed, the table's clock and the id, so its bits may never change.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.jit import (
    AHEAD,
    Floats,
    Ints,
    Slots,
    address_of,
    inline,
    inline_by_width,
    kernel,
    mix64,
    prefetch_item,
    prefetch_span,
    reads,
    writes,
)
from embedps._core.lanes import LANES, load, row_at, store
from embedps._core.narrow_lanes import TO_NEAREST, any_too_large, load_narrow, store_narrow
from embedps._core.row_loops import copy_row, fill_row
from embedps._core.spec import TableSpec
from embedps_server.store.gradients import Update
from embedps_server.store.index.entries import ABSENT, ENTRY, Entries
from embedps_server.store.rows.exact import ExactRows

# With the rows that it came from, it stays in a core's own cache.
_SCRATCH_VALUES = 1 << 15


class NarrowRows(ExactRows):
    def __init__(self, spec: TableSpec) -> None:
        super().__init__(spec)
        self._is_float16, self._seed = spec.value_dtype == "float16", np.uint64(spec.seed)
        self._wide = spec._width + spec.optimizer._state_width(spec._width)

    def stored(self, rows: Floats) -> NDArray[Any]:
        return rows.view(np.uint16)[:, : self._width]

    def _blocks(self, count: int) -> Iterator[tuple[slice, Floats, Slots]]:
        """Each with scratch, and the numbers of that."""
        step = min(max(_SCRATCH_VALUES // self._wide, 1), count)
        scratch, numbers = np.empty((step, self._wide), np.float32), np.arange(step, dtype=np.int32)
        for start in range(0, count, max(step, 1)):
            yield slice(start, start + step), scratch, numbers[: count - start]

    def read(self, rows: Floats, slots: Slots, out: Floats) -> None:
        _widen(self._width, self._is_float16, rows, slots, out)

    def initialize(self, rows: Floats, slots: Slots, ids: Ints) -> None:
        for block, scratch, numbers in self._blocks(len(slots)):
            self._fill(scratch, numbers, ids[block])
            _overwrite(self._width, self._is_float16, rows, slots[block], scratch, self._fresh_state)

    def overwrite(self, rows: Floats, slots: Slots, values: Floats) -> None:
        _overwrite(self._width, self._is_float16, rows, slots, values, self._fresh_state)

    def step(
        self, rows: Floats, update: Update, lr: float, keep_finite: bool, entries: Entries, clock: int
    ) -> int:
        width, is_float16, left_out = self._width, self._is_float16, 0
        undo = np.empty(self._wide, np.float32)
        for block, scratch, numbers in self._blocks(len(update.slots)):
            slots = update.slots[block]
            _widen(width, is_float16, rows, slots, scratch)
            live = numbers if not update.stale else np.where(slots < 0, np.int32(ABSENT), numbers)
            left_out += self._step(lr, scratch, live, update.gradients[block], undo)
            left_out += _write_back(width, is_float16, rows, slots, scratch, entries, self._seed, clock)
        return left_out


@inline
def _address(rows: Floats, slots: Slots, i: int) -> int:
    return address_of(rows) + 4 * rows.shape[1] * slots[min(i, len(slots) - 1)]


@inline
def _state_address(address: int, width: int) -> int:
    return address + 4 * ((width + 1) // 2)


@inline_by_width
def _widen_loop(width: int, is_float16: bool, rows: Floats, slots: Slots, out: Floats) -> None:
    state = out.shape[1] - width
    for i in range(len(slots)):
        prefetch_span(_address(rows, slots, i + AHEAD), 2 * width + 4 * state)
        source, target = _address(rows, slots, i), address_of(out) + 4 * out.shape[1] * i
        if slots[i] < 0:
            fill_row(np.float32(0), row_at(target, width))
            continue
        for j in range(0, width, LANES):
            store(row_at(target, width), j, load_narrow(source + 2 * j, width - j, is_float16))
        copy_row(row_at(_state_address(source, width), state), row_at(target + 4 * width, state))


@kernel(np.int64, np.bool_, reads(np.float32, 2), reads(np.int32), writes(np.float32, 2))
def _widen(width: int, is_float16: bool, rows: Floats, slots: Slots, out: Floats) -> None:
    """The values, and the state if `out` has room for it. A negative slot gives zeros."""
    _widen_loop(width, is_float16, rows, slots, out)


@inline_by_width
def _overwrite_loop(
    width: int, is_float16: bool, rows: Floats, slots: Slots, values: Floats, fresh: float
) -> None:
    state = rows.shape[1] - (width + 1) // 2
    for i in range(len(slots)):
        prefetch_span(_address(rows, slots, i + AHEAD), 4 * rows.shape[1])
        source, target = row_at(address_of(values) + 4 * values.shape[1] * i, width), _address(rows, slots, i)
        for j in range(0, width, LANES):
            store_narrow(target + 2 * j, width - j, is_float16, load(source, j), TO_NEAREST)
        fill_row(fresh, row_at(_state_address(target, width), state))


@kernel(np.int64, np.bool_, writes(np.float32, 2), reads(np.int32), reads(np.float32, 2), np.float32)
def _overwrite(
    width: int, is_float16: bool, rows: Floats, slots: Slots, values: Floats, fresh: float
) -> None:
    _overwrite_loop(width, is_float16, rows, slots, values, fresh)


@inline_by_width
def _write_back_loop(
    width: int,
    is_float16: bool,
    rows: Floats,
    slots: Slots,
    scratch: Floats,
    entries: Entries,
    key: np.uint64,
) -> int:
    state, left_out = scratch.shape[1] - width, 0
    for i in range(len(slots)):
        prefetch_item(entries, slots[min(i + 2 * AHEAD, len(slots) - 1)])
        if slots[i] < 0:
            continue
        source, target, too_large = (
            address_of(scratch) + 4 * scratch.shape[1] * i,
            _address(rows, slots, i),
            False,
        )
        for j in range(0, width, LANES):
            too_large |= any_too_large(is_float16, load(row_at(source, width), j))
        if too_large:
            left_out += 1
            continue
        noise = np.int64(mix64(np.uint64(entries[slots[i]].id) ^ key) >> np.uint64(32))
        for j in range(0, width, LANES):
            values = load(row_at(source, width), j)
            store_narrow(target + 2 * j, width - j, is_float16, values, (noise + j * 0x9E3779B9) & 0xFFFFFFFF)
        copy_row(row_at(source + 4 * width, state), row_at(_state_address(target, width), state))
    return left_out


@kernel(
    *(np.int64, np.bool_, writes(np.float32, 2), reads(np.int32), reads(np.float32, 2)),
    *(reads(ENTRY), np.uint64, np.int64),
)
def _write_back(
    width: int,
    is_float16: bool,
    rows: Floats,
    slots: Slots,
    scratch: Floats,
    entries: Entries,
    seed: np.uint64,
    clock: int,
) -> int:
    """A row that 16 bits cannot hold stays as it was. Returns how many did."""
    return _write_back_loop(width, is_float16, rows, slots, scratch, entries, mix64(mix64(clock) ^ seed))
