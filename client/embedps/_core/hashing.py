"""Stable ids from text and integers. Stored rows depend on these values, so they never change."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_array, as_ids, item_types
from embedps._core.jit import Ints, kernel, mix64, reads, writes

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
        return _hash(values, salt_key(salt))
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"hash_ids: {error.object[:40]!r} is not valid Unicode") from error


def salt_key(salt: str) -> int:
    return xxh3_64_intdigest(salt.encode())


def _hash(values: Any, key: int) -> NDArray[np.int64]:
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


@kernel(reads(np.int64), np.uint64, writes(np.uint64))
def _mix_each(ids: Ints, key: np.uint64, out: NDArray[np.uint64]) -> None:
    for i in range(len(ids)):
        out[i] = mix64(np.int64(np.uint64(ids[i]) ^ key))


def _mix(ids: Ints, key: int) -> Ints:
    bits = np.empty(ids.size, np.uint64)
    _mix_each(ids.ravel(), np.uint64(key), bits)
    return bits.view(np.int64).reshape(ids.shape)
