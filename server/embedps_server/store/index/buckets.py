"""The hash from id to slot, for use inside kernels.

A bucket is one cache line with twelve lanes. A lane holds a slot and a tag, which is a byte of the id's
hash, or 0 if the lane is free. One instruction compares all tags, so the usual search has no branch that
the processor could guess wrong. An id whose home is full goes on to the next bucket, and is counted in
`passed` until it leaves: there are no tombstones to slow a shard that evicts for ever.

Kernels get an id's hash from `hashed`. It is seeded, so that nobody can choose ids that share a bucket.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from embedps._core.jit import inline, mix64, prefetch_item
from embedps_server.store.index.entries import ABSENT, Entries

LANES = 12
BUCKET = np.dtype([("tags", np.uint8, LANES), ("passed", np.int32), ("slots", np.int32, LANES)])
# An array of BUCKET, whose fields kernels read as attributes.
Buckets = Any


@intrinsic
def _equal_bytes(_context: Any, address: Any, value: Any) -> Any:
    """Bit i says whether byte i of the sixteen at `address` is `value`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        sixteen = ir.VectorType(ir.IntType(8), 16)
        loaded = builder.load(builder.inttoptr(arguments[0], sixteen.as_pointer()), align=1)
        first = builder.insert_element(sixteen(None), arguments[1], ir.IntType(32)(0))
        repeated = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 16)(None))
        return builder.bitcast(builder.icmp_unsigned("==", loaded, repeated), ir.IntType(16))

    return types.uint16(types.int64, types.uint8), generate


@intrinsic
def _lowest_bit(_context: Any, bits: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


@inline
def _lanes_with(buckets: Buckets, at: int, tag: int) -> int:
    return np.int64(_equal_bytes(np.int64(buckets.ctypes.data) + 64 * at, tag)) & (1 << LANES) - 1  # type: ignore[return-value]


@inline
def hashed(id_: int, seed: int) -> np.uint64:
    return mix64(id_ ^ seed)


@inline
def _home(buckets: Buckets, bits: np.uint64) -> int:
    return np.int64((bits & np.uint64(0xFFFFFFFF)) * np.uint64(len(buckets)) >> np.uint64(32))  # type: ignore[return-value]


@inline
def _tag(bits: np.uint64) -> int:
    return max(np.int64(bits >> np.uint64(32)) & 0xFF, 1)  # type: ignore[return-value]


@inline
def _next(buckets: Buckets, at: int) -> int:
    return 0 if at + 1 == len(buckets) else at + 1


@inline
def prefetch_home(buckets: Buckets, bits: np.uint64) -> None:
    prefetch_item(buckets, _home(buckets, bits))


@inline
def guess(buckets: Buckets, bits: np.uint64) -> int:
    """By its home alone: a slot that may be another id's, ABSENT, or ABSENT - 1 if it may lie further on."""
    at = _home(buckets, bits)
    lanes = _lanes_with(buckets, at, _tag(bits))
    slot = buckets[at].slots[_lowest_bit(lanes | 1 << LANES - 1)]
    # Arithmetic, where a condition would compile to a branch.
    return slot + (lanes == 0) * (ABSENT - (buckets[at].passed > 0) - slot)


@inline
def search(buckets: Buckets, entries: Entries, id_: int, bits: np.uint64) -> int:
    at = _home(buckets, bits)
    for _ in range(len(buckets)):
        lanes = _lanes_with(buckets, at, _tag(bits))
        while lanes:
            slot = buckets[at].slots[_lowest_bit(lanes)]
            if entries[slot].id == id_:
                return slot
            lanes &= lanes - 1
        if not buckets[at].passed:
            break
        at = _next(buckets, at)
    return ABSENT


@inline
def add(buckets: Buckets, bits: np.uint64, slot: int) -> None:
    at = _home(buckets, bits)
    while not _lanes_with(buckets, at, 0):
        buckets[at].passed += 1
        at = _next(buckets, at)
    lane = _lowest_bit(_lanes_with(buckets, at, 0))
    buckets[at].tags[lane], buckets[at].slots[lane] = _tag(bits), slot


@inline
def discard(buckets: Buckets, bits: np.uint64, slot: int) -> None:
    at = _home(buckets, bits)
    while True:
        lanes = _lanes_with(buckets, at, _tag(bits))
        while lanes:
            if buckets[at].slots[_lowest_bit(lanes)] == slot:
                buckets[at].tags[_lowest_bit(lanes)] = 0
                return
            lanes &= lanes - 1
        buckets[at].passed -= 1
        at = _next(buckets, at)
