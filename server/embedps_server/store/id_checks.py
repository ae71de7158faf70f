"""The check that a request's ids are fit for the kernels."""

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Ints, Slots, kernel, reads, writes
from embedps._core.placement import owner
from embedps_server.store.index.buckets import hashed
from embedps_server.store.table import Table

_FINE, _OUT_OF_RANGE, _MISROUTED, _REPEATED = range(4)


@kernel(
    reads(np.int64), np.int64, np.int64, np.bool_, np.int64, np.int64, np.int64, np.int64, writes(np.int32)
)
def _first_fault(
    ids: Ints,
    lowest: int,
    highest: int,
    mixed: bool,
    size: int,
    shards: int,
    index: int,
    seed: int,
    seen: Slots,
) -> tuple[int, int]:
    """`seen` is a zeroed hash table of positions plus one; its length is a power of two."""
    mask = len(seen) - 1
    for i in range(len(ids)):
        if not lowest <= ids[i] <= highest:
            return _OUT_OF_RANGE, i
        if owner(ids[i], mixed, size, shards) != index:
            return _MISROUTED, i
        at = np.int64(hashed(ids[i], seed)) & mask
        while seen[at]:
            if ids[seen[at] - 1] == ids[i]:
                return _REPEATED, i
            at = at + 1 & mask
        seen[at] = i + 1
    return _FINE, 0


def check_ids(table: Table, ids: Ints, path: str) -> None:
    if not len(ids):
        return
    lowest, highest = table.spec._id_range
    place, home = table.share.placement, table.share.home
    # Mostly empty, so that the probe loop is rarely entered and well predicted.
    seen = np.zeros(1 << len(ids).bit_length() + (2 if len(ids) < 1 << 20 else 1), np.int32)
    fault, at = _first_fault(
        ids, lowest, highest, place.mixed, place.range_size, place.shards, home.index, home.hash_seed, seen
    )
    if fault != _FINE:
        expected = {
            _OUT_OF_RANGE: f"ids from {lowest} to {highest}, got {ids[at]}",
            _MISROUTED: f"ids of shard {home.index}, got {ids[at]}, which belongs to another",
            _REPEATED: f"distinct ids, got {ids[at]} twice",
        }
        raise InvalidArgument(f"table {table.spec.name!r}: {path}: expected {expected[fault]}")
