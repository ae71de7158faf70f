"""Kernels between a batch's arrays and its distinct rows.

The distinct rows lie in one buffer per shard, wherever the transport put it, so kernels reach them through
`addresses`: row `where[i]` starts at `addresses[where[i]]`. A negative `where` is padding.
"""

import numpy as np

from embedps._jit import (
    AHEAD,
    Floats,
    Ints,
    Slots,
    float_pointer,
    inline,
    kernel,
    prefetch_span,
    reads,
    writes,
)

# In the order of `inputs.POOLINGS`.
SUM, MEAN, SQRTN, MAX = range(4)

_ROUTE = (reads(np.int64), reads(np.int32))
_LISTS = (*_ROUTE, reads(np.int64), reads(np.float32), np.int64)


@kernel(writes(np.int64), np.bool_, reads(np.int64, 2), reads(np.int64), writes(np.int64))
def lay_out(bases: Ints, by_table: bool, counts: Ints, widths: Ints, addresses: Ints) -> None:
    """Rows follow one another from the base of their shard, or of their table. Uses `bases` up."""
    number = 0
    for shard in range(len(counts)):
        for table in range(len(widths)):
            block, step = table if by_table else shard, 4 * widths[table]
            base, count = bases[block], counts[shard, table]
            for i in range(count):
                addresses[number + i] = base + i * step
            bases[block] += count * step
            number += count


@inline
def _row(addresses: Ints, where: Slots, i: int, width: int) -> Floats:
    """A pointer to the row of id `i`, which is no padding. Also fetches a later one."""
    later = where[min(i + AHEAD, len(where) - 1)]
    prefetch_span(addresses[max(later, 0)], 4 * width)
    return float_pointer(addresses[where[i]])


@kernel(*_ROUTE, writes(np.float32, 2))
def gather(addresses: Ints, where: Slots, out: Floats) -> None:
    width = out.shape[1]
    for i in range(len(where)):
        target = out[i]
        if where[i] < 0:
            for j in range(width):
                target[j] = 0
        else:
            source = _row(addresses, where, i, width)
            for j in range(width):
                target[j] = source[j]


@kernel(*_ROUTE, reads(np.float32, 2))
def scatter(addresses: Ints, where: Slots, values: Floats) -> None:
    """Overwrite rows: the last of a repeated id wins."""
    width = values.shape[1]
    for i in range(len(where)):
        target, source = _row(addresses, where, i, width), values[i]
        for j in range(width):
            target[j] = source[j]


@kernel(*_ROUTE, reads(np.float32, 2))
def scatter_add(addresses: Ints, where: Slots, values: Floats) -> None:
    width = values.shape[1]
    for i in range(len(where)):
        if where[i] >= 0:
            target, source = _row(addresses, where, i, width), values[i]
            for j in range(width):
                target[j] += source[j]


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
            source, score = _row(addresses, where, i, len(target)), _score(scores, i)
            for j in range(len(target)):
                value = score * source[j]
                wins = (winners[j] < 0) | (value > target[j])
                target[j] = value if wins else target[j]
                winners[j] = i if wins else winners[j]


@kernel(*_LISTS, writes(np.float32, 2), writes(np.int32, 2))
def pool(
    addresses: Ints, where: Slots, offsets: Ints, scores: Floats, mode: int, out: Floats, winners: Slots
) -> None:
    """For MAX, `winners` gets the position that gave each value: the first of equals, or -1."""
    width = out.shape[1]
    for bag in range(len(out)):
        target = out[bag]
        for j in range(width):
            target[j] = 0
        if mode == MAX:
            _pool_max(addresses, where, offsets[bag], offsets[bag + 1], scores, target, winners[bag])
            continue
        for i in range(offsets[bag], offsets[bag + 1]):
            if where[i] >= 0:
                source, score = _row(addresses, where, i, width), _score(scores, i)
                for j in range(width):
                    target[j] += score * source[j]
        divisor = _divisor(where, offsets[bag], offsets[bag + 1], mode)
        for j in range(width):
            target[j] /= divisor


@kernel(*_LISTS, reads(np.float32, 2), reads(np.int32, 2))
def pool_backward(
    addresses: Ints, where: Slots, offsets: Ints, scores: Floats, mode: int, gradients: Floats, winners: Slots
) -> None:
    """Add each list's gradient to those of its rows."""
    width = gradients.shape[1]
    for bag in range(len(gradients)):
        gradient, divisor = gradients[bag], _divisor(where, offsets[bag], offsets[bag + 1], mode)
        if mode == MAX:
            for j in range(width):
                i = winners[bag, j]
                if i >= 0:
                    float_pointer(addresses[where[i]])[j] += _score(scores, i) * gradient[j]
            continue
        for i in range(offsets[bag], offsets[bag + 1]):
            if where[i] >= 0:
                target, weight = _row(addresses, where, i, width), _score(scores, i) / divisor
                for j in range(width):
                    target[j] += weight * gradient[j]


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
                row = _row(addresses, where, i, width)
                for j in range(width):
                    if mode != MAX or winners[bag, j] == i:
                        total += gradient[j] * row[j]
            out[i] = total / divisor
