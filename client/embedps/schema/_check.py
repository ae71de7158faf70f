"""Whether a record's data agrees with its structure. Kernels trust lengths that passed here."""

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps.schema._field import Field, Scalar, join
from embedps.schema._list import EVICTED, List


def check_record(record: Field, path: str = "") -> None:
    """Raise `InvalidArgument`, naming the field, unless all leaves are filled and all lengths add up.

    `path` is the record's own name, if it has one. Fields outside lists may differ in their counts.
    """
    _check(record, path, None, "")


def _check(field: Field, path: str, count: int | None, counted_by: str) -> None:
    """`count` is how many items `field` must have according to the lengths at `counted_by`."""
    if isinstance(field, Scalar):
        blob = field._require_blob(path)
        if count is not None and (blob.ndim <= field._declared.ndim or len(blob) != count):
            got = len(blob) if blob.ndim > field._declared.ndim else f"an array of shape {blob.shape}"
            raise InvalidArgument(f"{path}: expected {count} items, the sum of {counted_by}, got {got}")
    elif isinstance(field, List):
        lengths_path = join(path, "lengths")
        total = _total(field.lengths, lengths_path)
        _check(field.lengths, lengths_path, count, counted_by)
        _check(field.items, join(path, "values"), total, lengths_path)
        if EVICTED in field._children:
            _check(field._children[EVICTED], join(path, EVICTED), None, "")
    else:
        for name, child in field._children.items():
            _check(child, join(path, name), count, counted_by)


def _total(leaf: Scalar, path: str) -> int:
    lengths = leaf._require_blob(path)
    if lengths.ndim != 1:
        raise InvalidArgument(f"{path}: expected one dimension, got shape {lengths.shape}")
    if lengths.size == 0:
        return 0
    if lengths.dtype.kind not in "iu":
        raise InvalidArgument(f"{path}: expected integers, got {lengths.dtype}")
    if lengths.min() < 0:
        raise InvalidArgument(f"{path}: expected no negative length, got {lengths.min()}")
    if lengths.itemsize > 4 and lengths.max() >= 2**31:  # the sum could wrap around
        raise InvalidArgument(f"{path}: {lengths.max()} does not fit in int32")
    return int(lengths.sum(dtype=np.int64))
