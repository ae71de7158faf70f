"""Which shard owns an id."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from embedps import schema
from embedps._checks import INT64_MAX, whole_number
from embedps._errors import InvalidArgument
from embedps._ids import as_ids
from embedps._jit import Ints, Slots, inline, kernel, mix64, reads, writes

_MIXED_RANGE = 1 << 32


@inline
def _range_owner(index: int, size: int, shards: int) -> int:
    """The one rule of placement: equal ranges, with the remainder on the last shard."""
    if size == 0:
        return shards - 1
    return min(np.int64(np.uint64(index) // np.uint64(size)), shards - 1)  # type: ignore[return-value]


@inline
def owner(id_: int, mixed: bool, size: int, shards: int) -> int:
    return _range_owner(np.int64(mix64(id_) >> np.uint64(32)) if mixed else id_, size, shards)


@kernel(reads(np.int64), np.bool_, np.int64, np.int64, writes(np.int32))
def _find_owners(ids: Ints, mixed: bool, size: int, shards: int, owners: Slots) -> None:
    for i in range(len(ids)):
        owners[i] = owner(ids[i], mixed, size, shards)


@dataclass(frozen=True)
class Placement:
    """How one table's ids are split: by `index_num`, or after mixing them to 32 bits."""

    shards: int
    mixed: bool
    range_size: int

    @classmethod
    def of(cls, index_num: int | None, shards: int) -> "Placement":
        return cls(shards, index_num is None, (index_num or _MIXED_RANGE) // shards)

    def owners(self, ids: Ints) -> Slots:
        owners = np.empty(len(ids), np.int32)
        _find_owners(ids, self.mixed, self.range_size, self.shards, owners)
        return owners

    def span(self, shard: int, index_num: int | None) -> range:
        """The indices, or mixed ids, that `shard` owns."""
        start = shard * self.range_size
        last = shard == self.shards - 1
        return range(start, (index_num or _MIXED_RANGE) if last else start + self.range_size)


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


def check_id_range(ids: Ints, lowest: int, highest: int, what: str) -> None:
    if ids.size and not (lowest <= ids.min() and ids.max() <= highest):
        outside = ids[(ids < lowest) | (ids > highest)].flat[0]
        raise InvalidArgument(f"{what}: expected ids from {lowest} to {highest}, got {outside}")
