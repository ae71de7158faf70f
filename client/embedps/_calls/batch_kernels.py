"""Kernels between a batch's arrays and its distinct rows.

The distinct rows lie in one buffer per shard, wherever the transport put it, so kernels reach them through
`addresses`: row `where[i]` starts at `addresses[where[i]]`. A negative `where` is padding.
"""

import numpy as np

from embedps._core.jit import (
    AHEAD,
    Floats,
    Ints,
    Slots,
    address_of,
    inline,
    inline_by_width,
    kernel,
    prefetch_span,
    reads,
    writes,
)
from embedps._core.lanes import LANES, Lanes, any_nan, load, row_at, store
from embedps._core.lanes import zeros as lanes_of_zero
from embedps._core.row_loops import copy_row, fill_row

# In the order of `inputs.POOLINGS`.
SUM, MEAN, SQRTN, MAX = range(4)
# Set in the address of a sum whose memory has not been written yet, and counts as zeros.
UNWRITTEN = 1

_ROUTE = (reads(np.int64), reads(np.int32))
_LISTS = (*_ROUTE, reads(np.int64), reads(np.float32), np.int64)


@kernel(reads(np.float32))
def address(array: Floats) -> int:
    """Several times as fast as `array.ctypes.data`."""
    return address_of(array)


@kernel(writes(np.int64, 2), np.bool_, reads(np.int64, 2), reads(np.int64), writes(np.int64))
def find_addresses(spans: Ints, by_table: bool, counts: Ints, widths: Ints, addresses: Ints) -> bool:
    """`spans` has each block's address and number of values, and is used up. Returns whether they fit."""
    if len(spans) != 1 and len(spans) != counts.shape[1 if by_table else 0]:
        return False
    number = 0
    for shard in range(len(counts)):
        for table in range(len(widths)):
            block = 0 if len(spans) == 1 else table if by_table else shard
            base, count, step = spans[block, 0], counts[shard, table], 4 * widths[table]
            for i in range(count):
                addresses[number + i] = base + i * step
            spans[block, 0] += count * step
            spans[block, 1] -= count * widths[table]
            number += count
    left_over = 0
    for block in range(len(spans)):
        left_over |= spans[block, 1]
    return left_over == 0


@inline
def _locate(addresses: Ints, where: Slots, i: int, width: int) -> int:
    """The address of the row of id `i`, which is no padding. Also fetches a later one."""
    later = where[min(i + AHEAD, len(where) - 1)]
    prefetch_span(addresses[max(later, 0)] & ~UNWRITTEN, 4 * width)
    return addresses[where[i]] & ~UNWRITTEN


@inline
def _add_scaled(addresses: Ints, where: Slots, i: int, weight: float, values: Floats, zeros: Floats) -> Lanes:
    """Add to the row of id `i`. Returns NaN in some lane if it is then not finite, and otherwise zeros."""
    width, tagged = len(values), addresses[where[i]]
    target = row_at(_locate(addresses, where, i, width), width)
    # A choice of address needs no branch, which could not be predicted.
    before = row_at(address_of(zeros) if tagged & UNWRITTEN else tagged, width)
    addresses[where[i]] = tagged & ~UNWRITTEN
    differences = lanes_of_zero()
    for j in range(0, width, LANES):
        total = load(before, j) + weight * load(values, j)
        store(target, j, total)
        differences += total - total
    return differences


@inline_by_width
def _gather_loop(width: int, addresses: Ints, where: Slots, out: Floats) -> None:
    for i in range(len(where)):
        target = row_at(address_of(out) + 4 * width * i, width)
        if where[i] < 0:
            fill_row(np.float32(0), target)
        else:
            copy_row(row_at(_locate(addresses, where, i, width), width), target)


@kernel(*_ROUTE, writes(np.float32, 2))
def gather(addresses: Ints, where: Slots, out: Floats) -> None:
    _gather_loop(out.shape[1], addresses, where, out)


@kernel(*_ROUTE, reads(np.float32, 2))
def scatter(addresses: Ints, where: Slots, values: Floats) -> None:
    """Overwrite rows: the last of a repeated id wins."""
    width = values.shape[1]
    for i in range(len(where)):
        copy_row(values[i], row_at(_locate(addresses, where, i, width), width))


@inline_by_width
def _scatter_add_loop(width: int, addresses: Ints, where: Slots, values: Floats, zeros: Floats) -> bool:
    differences = lanes_of_zero()
    for i in range(len(where)):
        if where[i] >= 0:
            row = row_at(address_of(values) + 4 * width * i, width)
            differences += _add_scaled(addresses, where, i, np.float32(1), row, zeros)
    return not any_nan(differences)


@kernel(writes(np.int64), reads(np.int32), reads(np.float32, 2), reads(np.float32))
def scatter_add(addresses: Ints, where: Slots, values: Floats, zeros: Floats) -> bool:
    """`zeros` is a row of them. Returns whether the sums are finite."""
    return _scatter_add_loop(values.shape[1], addresses, where, values, zeros)


@inline
def _divisor(where: Slots, start: int, stop: int, mode: int) -> np.float32:
    if mode != MEAN and mode != SQRTN:
        return np.float32(1)
    length = 0
    for i in range(start, stop):
        length += where[i] >= 0
    size = np.float32(max(length, 1))
    return size if mode == MEAN else np.sqrt(size)


@inline
def _score(scores: Floats, i: int) -> np.float32:
    return scores[i] if len(scores) else np.float32(1)


@inline
def _pool_max(
    addresses: Ints, where: Slots, start: int, stop: int, scores: Floats, target: Floats, winners: Slots
) -> None:
    for j in range(len(target)):
        winners[j] = -1
    for i in range(start, stop):
        if where[i] >= 0:
            source, score = row_at(_locate(addresses, where, i, len(target)), len(target)), _score(scores, i)
            for j in range(len(target)):
                value = score * source[j]
                wins = (winners[j] < 0) | (value > target[j])
                target[j] = value if wins else target[j]
                winners[j] = i if wins else winners[j]


@inline_by_width
def _pool_sum(
    width: int, addresses: Ints, where: Slots, start: int, stop: int, scores: Floats, out: int
) -> None:
    target = row_at(out, width)
    for i in range(start, stop):
        if where[i] >= 0:
            source, score = row_at(_locate(addresses, where, i, width), width), _score(scores, i)
            for j in range(0, width, LANES):
                store(target, j, load(target, j) + score * load(source, j))


@inline_by_width
def _spread_gradient(
    width: int,
    addresses: Ints,
    where: Slots,
    start: int,
    stop: int,
    scores: Floats,
    divisor: float,
    gradient: int,
    zeros: Floats,
) -> Lanes:
    differences = lanes_of_zero()
    for i in range(start, stop):
        if where[i] >= 0:
            weight = _score(scores, i) / divisor
            differences += _add_scaled(addresses, where, i, weight, row_at(gradient, width), zeros)
    return differences


@kernel(*_LISTS, writes(np.float32, 2), writes(np.int32, 2))
def pool(
    addresses: Ints, where: Slots, offsets: Ints, scores: Floats, mode: int, out: Floats, winners: Slots
) -> None:
    """For MAX, `winners` gets the position that gave each value: the first of equals, or -1."""
    width = out.shape[1]
    for bag in range(len(out)):
        target = out[bag]
        fill_row(np.float32(0), target)
        if mode == MAX:
            _pool_max(addresses, where, offsets[bag], offsets[bag + 1], scores, target, winners[bag])
            continue
        _pool_sum(width, addresses, where, offsets[bag], offsets[bag + 1], scores, address_of(target))
        divisor = _divisor(where, offsets[bag], offsets[bag + 1], mode)
        for j in range(0, width, LANES):
            store(target, j, load(target, j) / divisor)


@kernel(writes(np.int64), *_LISTS[1:], reads(np.float32, 2), reads(np.int32, 2), reads(np.float32))
def pool_backward(
    addresses: Ints,
    where: Slots,
    offsets: Ints,
    scores: Floats,
    mode: int,
    gradients: Floats,
    winners: Slots,
    zeros: Floats,
) -> bool:
    """As `scatter_add`, with each list's gradient for its rows. For MAX, no row may be UNWRITTEN."""
    differences = lanes_of_zero()
    for bag in range(len(gradients)):
        gradient, divisor = gradients[bag], _divisor(where, offsets[bag], offsets[bag + 1], mode)
        if mode == MAX:
            for j in range(len(gradient)):
                i = winners[bag, j]
                if i >= 0:
                    row = row_at(addresses[where[i]], len(gradient))
                    row[j] += _score(scores, i) * gradient[j]
                    differences += lanes_of_zero() * row[j]
            continue
        start, stop = offsets[bag], offsets[bag + 1]
        differences += _spread_gradient(
            len(gradient), addresses, where, start, stop, scores, divisor, address_of(gradient), zeros
        )
    return not any_nan(differences)


@kernel(*_ROUTE, reads(np.int64), np.int64, reads(np.float32, 2), reads(np.int32, 2), writes(np.float32))
def score_backward(
    addresses: Ints, where: Slots, offsets: Ints, mode: int, gradients: Floats, winners: Slots, out: Floats
) -> None:
    """The gradient of each score, from the rows as they were looked up."""
    width = gradients.shape[1]
    for bag in range(len(gradients)):
        gradient, divisor = gradients[bag], _divisor(where, offsets[bag], offsets[bag + 1], mode)
        for i in range(offsets[bag], offsets[bag + 1]):
            total = np.float32(0)
            if where[i] >= 0:
                row = row_at(_locate(addresses, where, i, width), width)
                for j in range(width):
                    if mode != MAX or winners[bag, j] == i:
                        total += gradient[j] * row[j]
            out[i] = total / divisor
