"""Checks on single arguments."""

import math
import numbers

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps._core.limits import MAX_NAME_BYTES

INT64_MAX = 2**63 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
# Both count as integers, and the second would lose its unit.
_NOT_NUMBERS = (bool, np.timedelta64)


def whole_number(value: object, what: str, low: int, high: int = INT64_MAX) -> int:
    if (
        isinstance(value, _NOT_NUMBERS)
        or not isinstance(value, numbers.Integral)
        or not low <= int(value) <= high
    ):
        raise InvalidArgument(f"{what}: expected a whole number from {low:,} to {high:,}, got {value!r:.80}")
    return int(value)


def real_number(value: object, what: str, low: float = -math.inf) -> float:
    """A number that stays finite as a float32."""
    if (
        isinstance(value, _NOT_NUMBERS)
        or not isinstance(value, numbers.Real)
        or not (low <= float(value) and abs(float(value)) <= FLOAT32_MAX)
    ):
        bound = f" of at least {low:g}" if low > -math.inf else ""
        raise InvalidArgument(f"{what}: expected a finite number{bound}, got {value!r:.80}")
    return float(value)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgument(f"{what}: expected True or False, got {value!r:.80}")
    return bool(value)


def dtype_name(dtype: object) -> str:
    """Of a NumPy type, a torch dtype or a name."""
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")


def checked_name(name: object, what: str) -> str:
    """Table and checkpoint names. The rule keeps one from leaving its folder or rewriting a log line."""
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or not 0 < len(name.encode()) <= MAX_NAME_BYTES
        or name.startswith(".")
        or "/" in name
        or "\\" in name
    ):
        raise InvalidArgument(
            f"{what} name: expected 1 to {MAX_NAME_BYTES} bytes of printable text "
            f"without slashes or a leading dot, got {name!r:.160}"
        )
    return name
