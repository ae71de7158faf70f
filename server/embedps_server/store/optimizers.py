"""The update rules of `embedps.optim`, whose docstrings give the equations.

Every kernel applies `gradients[i]` to `values[slots[i]]` and `state[slots[i]]`, and skips negative slots.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from embedps import optim
from embedps._jit import AHEAD, Floats, Slots, inline, kernel, prefetch_row, reads, writes

Step = Callable[[float, Floats, Floats, Slots, Floats], None]

_F = np.float32
_ROWS = (writes(_F, 2), writes(_F, 2), reads(np.int32), reads(_F, 2))


@inline
def _fetch_ahead(values: Floats, state: Floats, slots: Slots, i: int) -> None:
    slot = slots[min(i + AHEAD, len(slots) - 1)]
    prefetch_row(values, slot)
    prefetch_row(state, slot)


@kernel(_F, _F, _F, *_ROWS)
def _sgd(
    momentum: float, decay: float, lr: float, values: Floats, state: Floats, slots: Slots, gradients: Floats
) -> None:
    for i in range(len(slots)):
        _fetch_ahead(values, state, slots, i)
        if slots[i] < 0:
            continue
        row, velocity, gradient = values[slots[i]], state[slots[i]], gradients[i]
        if len(velocity):
            for j in range(len(row)):
                velocity[j] = momentum * velocity[j] + (gradient[j] + decay * row[j])
                row[j] -= lr * velocity[j]
        else:
            for j in range(len(row)):
                row[j] -= lr * (gradient[j] + decay * row[j])


@kernel(_F, _F, _F, *_ROWS)
def _adagrad(
    eps: float, decay: float, lr: float, values: Floats, state: Floats, slots: Slots, gradients: Floats
) -> None:
    for i in range(len(slots)):
        _fetch_ahead(values, state, slots, i)
        if slots[i] < 0:
            continue
        row, squares, gradient = values[slots[i]], state[slots[i]], gradients[i]
        for j in range(len(row)):
            g = gradient[j] + decay * row[j]
            total = squares[j] + g * g
            squares[j] = total
            row[j] -= lr * (g / (np.sqrt(total) + eps))


@kernel(_F, _F, _F, *_ROWS)
def _rowwise_adagrad(
    eps: float, decay: float, lr: float, values: Floats, state: Floats, slots: Slots, gradients: Floats
) -> None:
    for i in range(len(slots)):
        _fetch_ahead(values, state, slots, i)
        if slots[i] < 0:
            continue
        row, gradient = values[slots[i]], gradients[i]
        squares = _F(0)
        for j in range(len(row)):
            g = gradient[j] + decay * row[j]
            squares += g * g
        state[slots[i], 0] += squares / _F(len(row))
        rate = lr / (np.sqrt(state[slots[i], 0]) + eps)
        for j in range(len(row)):
            row[j] -= rate * (gradient[j] + decay * row[j])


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
    values: Floats,
    state: Floats,
    slots: Slots,
    gradients: Floats,
) -> None:
    """A row's state is its first moments, its second moments, and its step count."""
    width = values.shape[1]
    shrink, new1, old2, new2 = _F(1 - lr * decoupled_decay), _F(1 - beta1), _F(beta2), _F(1 - beta2)
    for i in range(len(slots)):
        _fetch_ahead(values, state, slots, i)
        if slots[i] < 0:
            continue
        row, moments, gradient = values[slots[i]], state[slots[i]], gradients[i]
        first, second = moments[:width], moments[width:]
        second[width] += _F(1)
        rate = _F(lr / (1 - _power(beta1, int(second[width]))))
        correction = _F(math.sqrt(1 - _power(beta2, int(second[width]))))
        for j in range(width):
            g = gradient[j] + decay * row[j]
            mean = first[j] + new1 * (g - first[j])
            square = old2 * second[j] + new2 * g * g
            first[j], second[j] = mean, square
            row[j] = shrink * row[j] - rate * (mean / (np.sqrt(square) / correction + eps))


@kernel(_F, _F, _F, _F, *_ROWS)
def _ftrl(
    beta: float,
    l1: float,
    l2: float,
    lr: float,
    values: Floats,
    state: Floats,
    slots: Slots,
    gradients: Floats,
) -> None:
    """A row's state is the paper's z, then its n."""
    width = values.shape[1]
    for i in range(len(slots)):
        _fetch_ahead(values, state, slots, i)
        if slots[i] < 0 or lr == 0:
            continue
        row, sums, gradient = values[slots[i]], state[slots[i]], gradients[i]
        linear, squares = sums[:width], sums[width:]
        for j in range(width):
            n = squares[j] + gradient[j] * gradient[j]
            z = linear[j] + gradient[j] - (np.sqrt(n) - np.sqrt(squares[j])) / lr * row[j]
            linear[j], squares[j] = z, n
            divisor = (beta + np.sqrt(n)) / lr + l2
            row[j] = ((l1 if z > 0 else -l1) - z) / divisor if abs(z) > l1 and divisor > 0 else _F(0)


def stepper(optimizer: optim.Optimizer) -> Step:
    """A function of (lr, values, state, slots, gradients)."""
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
