"""Which shard owns an id."""

from dataclasses import dataclass

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Ints, Slots, inline, kernel, mix64, reads, writes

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


def overlap(first: range, second: range) -> int:
    """How many indices two spans have in common."""
    return max(min(first.stop, second.stop) - max(first.start, second.start), 0)


def check_id_range(ids: Ints, lowest: int, highest: int, what: str) -> None:
    if ids.size and not (lowest <= ids.min() and ids.max() <= highest):
        outside = ids[(ids < lowest) | (ids > highest)].flat[0]
        raise InvalidArgument(f"{what}: expected ids from {lowest} to {highest}, got {outside}")
