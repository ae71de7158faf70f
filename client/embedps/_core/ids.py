"""Whatever users hold ids in, as one int64 array."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.containers import check_items, has_boolean_column, unwrapped
from embedps._core.errors import InvalidArgument

_INT64 = np.dtype(np.int64)
_KIND_NAMES = {"U": "strings", "T": "strings", "S": "bytes"}


def as_ids(ids: Any, path: str = "ids") -> NDArray[np.int64]:
    """Return `ids` as an aligned, C-contiguous int64 array of the same shape.

    Values from 2**63 up keep their bits. Nothing is copied needlessly, so the result may share the
    caller's memory and may be read-only. `path` names the argument in errors.
    """
    if type(ids) is np.ndarray and ids.dtype is _INT64:
        flags = ids.flags
        if flags.c_contiguous and flags.aligned:
            return ids
    array = as_array(ids, path)
    if array.size == 0:
        return np.empty(array.shape, np.int64)
    kind = array.dtype.kind
    if kind == "O":
        return _from_objects(array, path)
    if kind not in "iu":
        raise _not_integers(path, _KIND_NAMES.get(kind, str(array.dtype)))
    if has_boolean_column(ids):
        raise _not_integers(path, "bool")
    # NumPy reads [True, 2] as [1, 2].
    if isinstance(ids, list | tuple) and ((array == 0) | (array == 1)).any():
        _refuse_bools(np.array(ids, dtype=object), path)
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    return np.require(array, np.int64, ["C_CONTIGUOUS", "ALIGNED"])


def as_array(values: Any, path: str) -> NDArray[Any]:
    """`np.asarray`, but nulls are refused, and Python's strings and large integers stay exact, as objects."""
    if type(values) is np.ndarray:
        return values
    try:
        if not isinstance(values, list | tuple | str | bytes):
            return np.asarray(unwrapped(values, path))
        first, depth = _first_item(values)
        if isinstance(values, list | tuple):
            check_items(values, depth, path)
        if isinstance(first, str | bytes):
            return np.array(values, dtype=object)
        array = np.asarray(values)
        if array.dtype.kind in "US":
            return np.array(values, dtype=object)
        # NumPy rounds [-1, 2**63], or a mix of int64 and uint64, to floats.
        if array.dtype == np.float64 and isinstance(first, int | np.integer):
            objects = np.array(values, dtype=object)
            if all(issubclass(kind, int | np.integer) for kind in item_types(objects)):
                return objects
        return array
    except InvalidArgument:
        raise
    except ValueError as error:
        raise InvalidArgument(
            f"{path}: expected a rectangular array; for ragged lists use schema.id_list(values, lengths)"
        ) from error
    except (TypeError, RuntimeError) as error:  # torch's, for a tensor on a GPU or in a graph
        raise InvalidArgument(f"{path}: cannot read this {type(values).__name__}: {error}") from error


def item_types(objects: NDArray[np.object_]) -> set[type]:
    return set(map(type, objects.ravel().tolist()))


def _first_item(values: Any) -> tuple[Any, int]:
    """The first single value, and the number of axes above it."""
    axes = 0
    for _ in range(65):  # past NumPy's most dimensions; a list may hold itself
        if isinstance(values, np.ndarray) and values.size:
            values, axes = np.asarray(values).flat[0], axes + values.ndim
        elif isinstance(values, list | tuple) and values:
            values, axes = values[0], axes + 1
        else:
            return values, axes + getattr(values, "ndim", hasattr(values, "__len__"))
    raise ValueError("too many dimensions")


def _from_objects(objects: NDArray[np.object_], path: str) -> NDArray[np.int64]:
    _refuse_bools(objects, path)
    check_items(objects.ravel().tolist(), 1, path)
    try:
        numbers = list(map(operator.index, objects.ravel().tolist()))
    except TypeError:
        names = {kind.__name__ for kind in item_types(objects) if not issubclass(kind, int | np.integer)}
        raise _not_integers(path, " and ".join(sorted(names))) from None
    for extreme in min(numbers), max(numbers):
        if not -(2**63) <= extreme < 2**64:
            shown = extreme if extreme.bit_length() <= 128 else f"a number of {extreme.bit_length()} bits"
            raise InvalidArgument(f"{path}: expected integers that fit in 64 bits, got {shown}")
    bits = np.array(numbers, dtype=object) & (2**64 - 1)
    return bits.astype(np.uint64).view(np.int64).reshape(objects.shape)


def _refuse_bools(objects: NDArray[np.object_], path: str) -> None:
    if item_types(objects) & {bool, np.bool_}:
        raise _not_integers(path, "bool")


def _not_integers(path: str, got: str) -> InvalidArgument:
    advice = "; embedps.hash_ids turns text into ids" if "str" in got or "bytes" in got else ""
    return InvalidArgument(f"{path}: expected integers, got {got}{advice}")
