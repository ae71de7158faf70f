"""Stable ids from text and integers. Stored rows depend on these values, so they never change."""

import sys
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ._errors import InvalidArgument
from ._ids import as_array, as_ids, item_types

_PATH = "hash_ids: values"


def hash_ids(values: Any, salt: str = "") -> NDArray[np.int64]:
    """Return an int64 id for each string, bytes object or integer, in the shape of `values`.

    Ids are the same on every machine and in every release. A salt keeps apart features that share a
    table. With `key = XXH3_64(salt as UTF-8)`, and the result's 64 bits read as signed:

    - text gives `XXH3_64(text as UTF-8, seed=key)`, so "a" and b"a" agree, but "7" and 7 do not;
    - an integer gives SplitMix64's finalizer of `integer XOR key`, so under one salt no two collide.
    """
    if not isinstance(salt, str):
        raise InvalidArgument(f"hash_ids: expected a string as salt, got {type(salt).__name__}")
    try:
        return _hash(values, xxh3_64_intdigest(salt.encode()))
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"hash_ids: {error.object[:40]!r} is not valid Unicode") from error


def _hash(values: Any, key: int) -> NDArray[np.int64]:
    arrow = sys.modules.get("pyarrow")  # whoever holds an Arrow array has imported it
    if arrow and isinstance(values, arrow.Array | arrow.ChunkedArray):
        if values.null_count:
            raise InvalidArgument(f"{_PATH}: found {values.null_count} nulls; fill or drop them first")
        values = values.to_numpy(zero_copy_only=False)
    array = as_array(values, _PATH)
    kind = array.dtype.kind
    if kind in "iu" or array.size == 0:
        return _mix(as_ids(values, _PATH), key)
    if kind not in "OUST":
        raise InvalidArgument(f"{_PATH}: expected strings, bytes or integers, got {array.dtype}")
    return _hash_objects(array.astype(object, copy=False).ravel(), key).reshape(array.shape)


def _hash_objects(objects: NDArray[np.object_], key: int) -> NDArray[np.int64]:
    kinds = item_types(objects)
    if len(kinds) > 1:
        ids = np.empty(len(objects), np.int64)
        kind_of = np.array(list(map(id, map(type, objects))))
        for kind in kinds:
            chosen = kind_of == id(kind)
            ids[chosen] = _hash_objects(objects[chosen], key)
        return ids
    (kind,) = kinds
    if issubclass(kind, int | np.integer):
        return _mix(as_ids(objects, _PATH), key)
    if not issubclass(kind, str | bytes):
        raise InvalidArgument(f"{_PATH}: expected strings, bytes or integers, got {kind.__name__}")
    texts: Iterable[Any] = objects.tolist()
    if issubclass(kind, str):
        texts = map(str.encode, texts)
    return np.fromiter(map(xxh3_64_intdigest, texts, repeat(key)), np.uint64, len(objects)).view(np.int64)


def _mix(ids: NDArray[np.int64], key: int) -> NDArray[np.int64]:
    bits = ids.reshape(-1).view(np.uint64) ^ np.uint64(key)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits.view(np.int64).reshape(ids.shape)
