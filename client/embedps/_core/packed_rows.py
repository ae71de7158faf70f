"""The forms in which exported rows are kept. Each packs a row into whole float32 words."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.checks import dtype_name
from embedps._core.errors import InvalidArgument

DTYPES = ("float32", "float16", "int8")
# (rows, words) of float32. Only for "float32" are they the values.
Packed = NDArray[np.float32]
_LEVELS = 255


def checked_dtype(dtype: Any, what: str) -> str:
    name = dtype_name(dtype)
    if name not in DTYPES:
        raise InvalidArgument(f"{what}: dtype: expected one of {DTYPES}, got {name:.80}")
    return name


def empty(count: int, width: int, dtype: str) -> Packed:
    """An int8 row is its scale, its offset, and then its codes."""
    words = {"float32": width, "float16": math.ceil(width / 2), "int8": 2 + math.ceil(width / 4)}[dtype]
    return (np.empty if dtype == "float32" else np.zeros)((count, words), np.float32)


def parts(packed: Packed, width: int, dtype: str) -> dict[str, NDArray[Any]]:
    """Views of it, named as the columns of a file are."""
    if dtype == "int8":
        return {
            "codes": packed.view(np.uint8)[:, 8 : 8 + width],
            "scale": packed[:, 0],
            "offset": packed[:, 1],
        }
    return {"embedding": packed.view(dtype)[:, :width]}


def pack(ids: NDArray[np.int64], values: NDArray[np.float32], dtype: str) -> Packed:
    """`values` is (rows, width). A row that would not stay finite is refused."""
    if dtype == "float32":
        return values
    packed = empty(*values.shape, dtype)  # type: ignore[call-arg]
    columns = parts(packed, values.shape[1], dtype)
    with np.errstate(all="ignore"):
        if dtype == "float16":
            columns["embedding"][:] = values
            sound = np.isfinite(columns["embedding"]).all(axis=1)
        else:
            offset = columns["offset"][:] = values.min(axis=1)
            scale = columns["scale"][:] = (values.max(axis=1) - offset) / np.float32(_LEVELS)
            steps = (values - offset[:, None]) / np.where(scale > 0, scale, np.float32(1))[:, None]
            columns["codes"][:] = np.minimum(np.rint(steps), _LEVELS)
            sound = np.isfinite(_LEVELS * scale + offset)
    if not sound.all():
        raise InvalidArgument(f"the row of id {ids[sound.argmin()]} is not finite as {dtype}; use float32")
    return packed


def unpack(packed: Packed, width: int, dtype: str) -> NDArray[np.float32]:
    """(rows, width). For "float32" it is `packed` itself."""
    if dtype == "float32":
        return packed
    columns = parts(packed, width, dtype)
    if dtype == "float16":
        return columns["embedding"].astype(np.float32)
    values = columns["codes"].astype(np.float32)
    values *= columns["scale"][:, None]
    values += columns["offset"][:, None]
    return values
