"""The type of a leaf, and turning data into a blob of that type without losing any of it."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_array, as_ids, item_types

UNTYPED = np.dtype(np.void)


def parse_type(spec: Any) -> np.dtype[Any]:
    """The dtype for a NumPy type, `str`, None or `(type, shape)`."""
    if isinstance(spec, np.ndarray):
        raise TypeError("expected a dtype or a field, got an array; pass data as Scalar(dtype, blob)")
    if not isinstance(spec, tuple):
        dtype = UNTYPED if spec is None else np.dtype(spec)
        if dtype.base.kind not in "UTS":
            return dtype
        # Text has no width, so that filling never cuts it short.
        return with_shape(np.dtype(bytes if dtype.base.kind == "S" else str), dtype.shape)
    base, sizes = spec
    shape = tuple(map(operator.index, sizes if isinstance(sizes, tuple | list) else (sizes,)))
    if any(size < 0 for size in shape):
        raise InvalidArgument(f"expected a shape without negative sizes, got {shape}")
    dtype = parse_type(base)
    if dtype == UNTYPED and base is not None:
        raise TypeError("np.void cannot have a shape; (None, shape) is an untyped field that has one")
    return with_shape(dtype.base, shape + dtype.shape)


def with_shape(base: np.dtype[Any], shape: tuple[int, ...]) -> np.dtype[Any]:
    if not shape:
        return base
    if base.itemsize == 0:  # NumPy gives no shape to a type without a size
        return np.dtype((object if base == UNTYPED else f"{base.kind}1", shape))
    return np.dtype((base, shape))


def type_name(dtype: np.dtype[Any]) -> str:
    base = dtype.base
    return {"U": "str", "S": "bytes", "V": "untyped", "O": "untyped"}.get(base.kind, base.name)


def to_blob(data: Any, dtype: np.dtype[Any], path: str) -> NDArray[Any]:
    """`data` as an array of items of `dtype`; the same array if it already is one."""
    blob = data if type(data) is np.ndarray else as_array(data, path)
    base, shape = dtype.base, dtype.shape
    if blob.dtype != base and base.kind not in "VO":
        blob = _convert(blob, base, path)
    if blob.ndim == 0 and not isinstance(data, np.ndarray):
        blob = blob.reshape(1)
    if shape and blob.shape[-len(shape) :] != shape:
        if blob.shape != (0,):
            raise InvalidArgument(f"{path}: expected items of shape {shape}, got an array of {blob.shape}")
        blob = blob.reshape(0, *shape)
    return blob


def _convert(blob: NDArray[Any], target: np.dtype[Any], path: str) -> NDArray[Any]:
    kind = blob.dtype.kind
    if blob.size == 0:
        return blob.astype(target)
    if target.kind in "US":
        text = str if target.kind == "U" else bytes
        if kind == target.kind or (kind == "T" and text is str):
            return blob
        if kind == "O" and all(issubclass(found, text) for found in item_types(blob)):
            return blob
    elif target.kind in "iu" and kind in "iuO":
        return _to_integers(blob, target, path)
    elif target.kind == "f" and kind == "f":
        return _round_floats(blob, target, path)
    elif target.kind in "fb" and kind in "iu":
        with np.errstate(over="ignore", invalid="ignore"):
            converted = blob.astype(target)
            _refuse(blob, converted.astype(blob.dtype) != blob, target, path)
        return converted
    elif np.can_cast(blob.dtype, target, "safe"):
        return blob.astype(target)
    got = " and ".join(sorted(t.__name__ for t in item_types(blob))) if kind == "O" else type_name(blob.dtype)
    raise InvalidArgument(f"{path}: expected {type_name(target)}, got {got}")


def _to_integers(blob: NDArray[Any], target: np.dtype[Any], path: str) -> NDArray[Any]:
    if target == np.int64 or blob.dtype.kind == "O":
        ids = as_ids(blob, path)
        if target == np.int64:
            return ids
    limits = np.iinfo(target)
    if blob.min() < limits.min or blob.max() > limits.max:
        _refuse(blob, (blob < limits.min) | (blob > limits.max), target, path)
    return blob.astype(target)


def _round_floats(blob: NDArray[Any], target: np.dtype[Any], path: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        rounded = blob.astype(target)
    if np.isinf(rounded).any():
        _refuse(blob, np.isinf(rounded) & np.isfinite(blob), target, path)
    return rounded


def _refuse(blob: NDArray[Any], lost: Any, target: np.dtype[Any], path: str) -> None:
    if np.any(lost):
        raise InvalidArgument(f"{path}: {blob[lost].flat[0]} does not fit in {target.name}")
