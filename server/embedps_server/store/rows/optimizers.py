"""The update rules of `embedps.optim`, whose docstrings give the equations.

Every kernel applies `gradients[i]` to `rows[slots[i]]`, which is a row's values and then its state, and skips
negative slots. It takes back an update that leaves any of them not finite, and returns how many it took
back. `undo` is scratch for that, as wide as `rows`; if it is empty, every update stands.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from embedps import optim
from embedps._core.jit import (
    AHEAD,
    Floats,
    Slots,
    address_of,
    inline,
    inline_by_width,
    kernel,
    prefetch_span,
    reads,
    writes,
)
from embedps._core.lanes import LANES, load, row_at, sqrt, store
from embedps._core.row_loops import copy_row, is_finite

Step = Callable[[float, Floats, Slots, Floats, Floats], int]

_F = np.float32
_ROWS = (writes(_F, 2), reads(np.int32), reads(_F, 2), writes(_F))


@inline
def _begin(rows: Floats, size: int, slots: Slots, i: int, undo: Floats) -> int:
    """Save the `size` values in slot `i`, fetch a later one, and return the former's address."""
    prefetch_span(address_of(rows) + 4 * size * slots[min(i + AHEAD, len(slots) - 1)], 4 * size)
    address = address_of(rows) + 4 * size * slots[i]
    if len(undo):
        copy_row(row_at(address, size), row_at(address_of(undo), size))
    return address


@inline
def _undo_overflow(address: int, size: int, undo: Floats) -> bool:
    if not len(undo) or is_finite(row_at(address, size)):
        return False
    copy_row(undo, row_at(address, len(undo)))
    return True


@inline_by_width
def _sgd_loop(
    width: int,
    momentum: float,
    decay: float,
    lr: float,
    rows: Floats,
    slots: Slots,
    gradients: Floats,
    undo: Floats,
) -> int:
    size, overflows = rows.shape[1], 0
    for i in range(len(slots)):
        if slots[i] < 0:
            continue
        address, gradient = _begin(rows, size, slots, i, undo), row_at(address_of(gradients[i]), width)
        row, velocity = row_at(address, width), row_at(address + 4 * width, width)
        for j in range(0, width, LANES):
            values = load(row, j)
            change = load(gradient, j) + decay * values
            if size > width:
                change = momentum * load(velocity, j) + change
                store(velocity, j, change)
            store(row, j, values - lr * change)
        overflows += _undo_overflow(address, size, undo)
    return overflows


@kernel(_F, _F, _F, *_ROWS)
def _sgd(
    momentum: float, decay: float, lr: float, rows: Floats, slots: Slots, gradients: Floats, undo: Floats
) -> int:
    return _sgd_loop(gradients.shape[1], momentum, decay, lr, rows, slots, gradients, undo)


@inline_by_width
def _adagrad_loop(
    width: int,
    eps: float,
    decay: float,
    lr: float,
    rows: Floats,
    slots: Slots,
    gradients: Floats,
    undo: Floats,
) -> int:
    overflows = 0
    for i in range(len(slots)):
        if slots[i] < 0:
            continue
        address, gradient = _begin(rows, 2 * width, slots, i, undo), row_at(address_of(gradients[i]), width)
        row, squares = row_at(address, width), row_at(address + 4 * width, width)
        for j in range(0, width, LANES):
            values = load(row, j)
            g = load(gradient, j) + decay * values
            total = load(squares, j) + g * g
            store(squares, j, total)
            store(row, j, values - lr * (g / (sqrt(total) + eps)))
        overflows += _undo_overflow(address, 2 * width, undo)
    return overflows


@kernel(_F, _F, _F, *_ROWS)
def _adagrad(
    eps: float, decay: float, lr: float, rows: Floats, slots: Slots, gradients: Floats, undo: Floats
) -> int:
    return _adagrad_loop(gradients.shape[1], eps, decay, lr, rows, slots, gradients, undo)


@inline_by_width
def _rowwise_adagrad_loop(
    width: int,
    eps: float,
    decay: float,
    lr: float,
    rows: Floats,
    slots: Slots,
    gradients: Floats,
    undo: Floats,
) -> int:
    overflows = 0
    for i in range(len(slots)):
        if slots[i] < 0:
            continue
        address, gradient = _begin(rows, width + 1, slots, i, undo), row_at(address_of(gradients[i]), width)
        row, state, squares = row_at(address, width), row_at(address + 4 * width, 1), _F(0)
        # One by one: another order would give other bits.
        for j in range(width):
            g = gradient[j] + decay * row[j]
            squares += g * g
        state[0] += squares / _F(width)
        rate = lr / (np.sqrt(state[0]) + eps)
        for j in range(0, width, LANES):
            values = load(row, j)
            store(row, j, values - rate * (load(gradient, j) + decay * values))
        overflows += _undo_overflow(address, width + 1, undo)
    return overflows


@kernel(_F, _F, _F, *_ROWS)
def _rowwise_adagrad(
    eps: float, decay: float, lr: float, rows: Floats, slots: Slots, gradients: Floats, undo: Floats
) -> int:
    return _rowwise_adagrad_loop(gradients.shape[1], eps, decay, lr, rows, slots, gradients, undo)


@inline
def _power(base: float, exponent: int) -> float:
    """By squaring, since libm's pow differs between machines."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


@kernel(np.float64, np.float64, _F, _F, np.float64, np.float64, *_ROWS)
def _adam(
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    decoupled_decay: float,
    lr: float,
    rows: Floats,
    slots: Slots,
    gradients: Floats,
    undo: Floats,
) -> int:
    """A row's state is its first moments, its second moments, and its step count."""
    width, overflows = gradients.shape[1], 0
    shrink, new1, old2, new2 = _F(1 - lr * decoupled_decay), _F(1 - beta1), _F(beta2), _F(1 - beta2)
    for i in range(len(slots)):
        if slots[i] < 0:
            continue
        address = _begin(rows, rows.shape[1], slots, i, undo)
        row, state = rows[slots[i]][:width], rows[slots[i]][width:]
        first, second = state[:width], state[width : 2 * width]
        state[2 * width] += _F(1)
        rate = _F(lr / (1 - _power(beta1, int(state[2 * width]))))
        correction = _F(math.sqrt(1 - _power(beta2, int(state[2 * width]))))
        for j in range(0, width, LANES):
            values = load(row, j)
            g = load(gradients[i], j) + decay * values
            mean = load(first, j) + new1 * (g - load(first, j))
            square = old2 * load(second, j) + new2 * g * g
            store(first, j, mean)
            store(second, j, square)
            store(row, j, shrink * values - rate * (mean / (sqrt(square) / correction + eps)))
        overflows += _undo_overflow(address, rows.shape[1], undo)
    return overflows


@kernel(_F, _F, _F, _F, *_ROWS)
def _ftrl(
    beta: float, l1: float, l2: float, lr: float, rows: Floats, slots: Slots, gradients: Floats, undo: Floats
) -> int:
    """A row's state is the paper's z, then its n."""
    width, overflows = gradients.shape[1], 0
    for i in range(len(slots)):
        if slots[i] < 0 or lr == 0:
            continue
        address = _begin(rows, rows.shape[1], slots, i, undo)
        row, state = rows[slots[i]][:width], rows[slots[i]][width:]
        gradient, linear, squares = gradients[i], state[:width], state[width:]
        for j in range(width):
            n = squares[j] + gradient[j] * gradient[j]
            z = linear[j] + gradient[j] - (np.sqrt(n) - np.sqrt(squares[j])) / lr * row[j]
            linear[j], squares[j] = z, n
            divisor = (beta + np.sqrt(n)) / lr + l2
            row[j] = ((l1 if z > 0 else -l1) - z) / divisor if abs(z) > l1 and divisor > 0 else _F(0)
        overflows += _undo_overflow(address, rows.shape[1], undo)
    return overflows


def stepper(optimizer: optim.Optimizer) -> Step:
    """A function of (lr, rows, slots, gradients, undo)."""
    match optimizer:
        case optim.SGD():
            return partial(_sgd, optimizer.momentum, optimizer.weight_decay)
        case optim.Adagrad():
            return partial(_adagrad, optimizer.eps, optimizer.weight_decay)
        case optim.RowwiseAdagrad():
            return partial(_rowwise_adagrad, optimizer.eps, optimizer.weight_decay)
        case optim.Adam():
            return partial(_adam, *optimizer.betas, optimizer.eps, optimizer.weight_decay, 0.0)
        case optim.AdamW():
            return partial(_adam, *optimizer.betas, optimizer.eps, 0.0, optimizer.weight_decay)
        case optim.FTRL():
            return partial(_ftrl, optimizer.beta, optimizer.l1, optimizer.l2)
    raise TypeError(optimizer)


def fresh_state(optimizer: optim.Optimizer) -> float:
    """What every value of a new row's state starts as."""
    return getattr(optimizer, "initial_accumulator_value", 0.0)
