"""Loops over one row, for use inside kernels."""

from embedps._core.jit import Floats, inline
from embedps._core.lanes import LANES, any_nan, load, store, zeros


@inline
def copy_row(source: Floats, target: Floats) -> None:
    """As many values as `target` has."""
    for j in range(0, len(target), LANES):
        store(target, j, load(source, j))


@inline
def add_row(source: Floats, target: Floats) -> None:
    for j in range(0, len(target), LANES):
        store(target, j, load(target, j) + load(source, j))


@inline
def fill_row(value: float, target: Floats) -> None:
    """`value` is float32."""
    for j in range(0, len(target), LANES):
        store(target, j, value)


@inline
def is_finite(row: Floats) -> bool:
    differences = zeros()
    for j in range(0, len(row), LANES):
        # NaN for infinity too.
        differences += load(row, j) - load(row, j)
    return not any_nan(differences)
