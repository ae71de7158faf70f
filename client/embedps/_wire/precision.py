"""Rows in transit: rounding to 16 bits and back, and the checks that they are finite and fit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Floats, Ints, kernel, reads, writes
from embedps._core.spec import LARGEST_VALUES, TableSpec

# NumPy has no bfloat16, so its bits travel as uint16.
ROW_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
}
_EXPONENTS = {"f": 0x7F800000, "e": 0x7C00, "H": 0x7F80}


@kernel(reads(np.uint32), writes(np.uint16))
def _round_to_bfloat16(bits: NDArray[np.uint32], out: NDArray[np.uint16]) -> None:
    for i in range(len(bits)):
        # To nearest, ties to even. A NaN must not carry over into the sign.
        rounded = np.uint32(bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16
        out[i] = 0x7FC0 if bits[i] & 0x7FFFFFFF > 0x7F800000 else rounded


@kernel(reads(np.uint16), writes(np.uint32))
def _widen_bfloat16(bits: NDArray[np.uint16], out: NDArray[np.uint32]) -> None:
    for i in range(len(bits)):
        out[i] = bits[i] << 16


@kernel(reads(np.uint32))
def _largest_magnitude(bits: NDArray[np.uint32]) -> int:
    largest = np.uint32(0)
    for i in range(len(bits)):
        largest = max(largest, np.uint32(bits[i] & 0x7FFFFFFF))
    return int(largest)


def narrow(rows: Floats, out: NDArray[Any]) -> None:
    """Round flat `rows` into `out`, which has a 16-bit dtype."""
    if out.dtype == np.uint16:
        _round_to_bfloat16(rows.view(np.uint32), out)
    else:
        with np.errstate(over="ignore"):
            out[:] = rows


def widen(rows: NDArray[Any]) -> Floats:
    """Flat `rows` as float32, without a copy if they are already."""
    if rows.dtype != np.uint16:
        return rows.astype(np.float32, copy=False)
    out = np.empty(len(rows), np.uint32)
    _widen_bfloat16(rows, out)
    return out.view(np.float32)


def all_finite(rows: NDArray[Any]) -> bool:
    """Whether contiguous `rows`, of any of ROW_DTYPES, hold neither NaN nor infinity."""
    flat, exponent = rows.reshape(-1), _EXPONENTS[rows.dtype.char]
    if rows.itemsize == 4:
        return _largest_magnitude(flat.view(np.uint32)) < exponent
    return _largest_half_magnitude(flat.view(np.uint16)) < exponent


def check_fits(ids: Ints, rows: Floats, spec: TableSpec, what: str) -> None:
    """Refuse finite rows, one for each id, that the table's `value_dtype` cannot hold."""
    largest = LARGEST_VALUES[spec.value_dtype]
    if spec.value_dtype != "float32" and rows.size and max(rows.max(), -rows.min()) > largest:
        first = (np.abs(rows).reshape(len(ids), -1) > largest).any(axis=1).argmax()
        raise InvalidArgument(
            f"{what}: the row of id {ids[first]} has a value beyond ±{largest:.5g}, which {spec.value_dtype} "
            "cannot hold"
        )


@kernel(reads(np.uint16))
def _largest_half_magnitude(bits: NDArray[np.uint16]) -> int:
    largest = np.uint16(0)
    for i in range(len(bits)):
        largest = max(largest, np.uint16(bits[i] & 0x7FFF))
    return int(largest)
