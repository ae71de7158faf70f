"""The rule of placement, for users' own ids and records."""

from typing import Any, Literal

import numpy as np

from embedps import schema
from embedps._core.checks import INT64_MAX, whole_number
from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_ids
from embedps._core.placement import Placement, check_id_range


def shard_index(
    ids: Any,
    index_num: int,
    nshards: int,
    shard_id: int,
    ignore_value: int = -1,
    rounding: Literal["floor", "ceil"] = "floor",
) -> Any:
    """Renumber the ids that shard `shard_id` owns from 0, and replace the others by `ignore_value`.

    With `size = index_num // nshards`, shard `id // size` owns an id. The last shard also owns the
    remainder, numbered on from `size`. `rounding="ceil"` rounds `size` up instead. The result has the
    shape and dtype of `ids`; a list record keeps its lengths. Ids outside `[0, index_num)` are refused.
    """
    if isinstance(ids, schema.Field):
        return _shard_record(ids, index_num, nshards, shard_id, ignore_value, rounding)
    index_num = whole_number(index_num, "shard_index: index_num", 1)
    nshards = whole_number(nshards, "shard_index: nshards", 1, 2**31 - 1)
    shard_id = whole_number(shard_id, "shard_index: shard_id", 0, nshards - 1)
    if rounding not in ("floor", "ceil"):
        raise InvalidArgument(f"shard_index: rounding: expected 'floor' or 'ceil', got {rounding!r}")
    wide = as_ids(ids)
    check_id_range(wide, 0, index_num - 1, "shard_index")
    dtype = np.asarray(ids).dtype if hasattr(ids, "dtype") else wide.dtype
    dtype = dtype if dtype.kind in "iu" else wide.dtype
    # A negative value in an unsigned dtype keeps its bits, as ids do.
    lowest = -(1 << (8 * dtype.itemsize - 1))
    highest = min(int(np.iinfo(dtype).max), INT64_MAX)
    ignore_value = whole_number(ignore_value, f"shard_index: ignore_value for {dtype}", lowest, highest)
    size = index_num // nshards if rounding == "floor" else -(-index_num // nshards)
    owners = Placement(nshards, False, size).owners(wide.reshape(-1)).reshape(wide.shape)
    start = min(shard_id * size, INT64_MAX)
    return np.where(owners == shard_id, wide - start, ignore_value).astype(dtype)


def _shard_record(record: schema.Field, *rule: Any) -> schema.Field:
    if not isinstance(record, schema.Scalar | schema.List) or not record.has_blobs():
        raise InvalidArgument(f"shard_index: expected ids or a filled list of ids, got {record!r:.200}")
    leaves = [name.rpartition(":")[2] for name in record.field_names()]
    # In a scored list the keys are the ids, and the values are scores.
    kept = ("lengths", "values") if "keys" in leaves else ("lengths",)
    blobs = [
        blob if leaf in kept else shard_index(blob, *rule)
        for leaf, blob in zip(leaves, record.field_blobs(), strict=True)
    ]
    return schema.from_blob_list(record, blobs)
