"""New rows as a pure function of initializer, seed and id.

Stored journals are replayed through this code, so its bits may never change. It uses only arithmetic
that IEEE 754 defines exactly: the logarithm is our own because libm's differs between machines.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from embedps import init
from embedps._core.jit import AHEAD, Floats, Ints, Slots, inline, kernel, mix64, prefetch_row, reads, writes
from embedps._core.row_loops import fill_row

Fill = Callable[[Floats, Slots, Ints], None]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROWS = (np.int64, np.float32, writes(np.float32, 2), reads(np.int32), reads(np.int64))


@inline
def _stream(seed: np.uint64, id_: int) -> np.uint64:
    return mix64(mix64(np.uint64(id_) + _GOLDEN) ^ seed)


@inline
def _draw(stream: np.uint64, number: int) -> tuple[float, float]:
    """Two values in [0, 1) from output `number` of the SplitMix64 generator that starts at `stream`."""
    bits = mix64(stream + np.uint64(number + 1) * _GOLDEN)
    return np.int32(bits >> np.uint64(40)) * 2.0**-24, np.int32(bits & np.uint64(0xFFFFFF)) * 2.0**-24


@inline
def _log(x: float) -> float:
    """For 0 < x < 1, to about 1e-11."""
    exponent = 0
    while x < 0.7071067811865476:
        x *= 2.0
        exponent -= 1
    z = (x - 1.0) / (x + 1.0)
    square = z * z
    series = 1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9 + square * (1 / 11))))
    return 2.0 * z * (1.0 + square * series) + exponent * 0.6931471805599453


@inline
def _begin(width: int, fresh_state: float, rows: Floats, slots: Slots, i: int) -> None:
    """Start the state in slot `i` afresh, and fetch a later one."""
    prefetch_row(rows, slots[min(i + AHEAD, len(slots) - 1)])
    fill_row(fresh_state, rows[slots[i]][width:])


@kernel(np.float32, *_ROWS)
def _fill_constant(
    value: float, width: int, fresh_state: float, rows: Floats, slots: Slots, _ids: Ints
) -> None:
    for i in range(len(slots)):
        _begin(width, fresh_state, rows, slots, i)
        fill_row(value, rows[slots[i]][:width])


@kernel(np.uint64, np.float64, np.float64, *_ROWS)
def _fill_uniform(
    seed: np.uint64,
    low: float,
    high: float,
    width: int,
    fresh_state: float,
    rows: Floats,
    slots: Slots,
    ids: Ints,
) -> None:
    half = width // 2
    for i in range(len(slots)):
        _begin(width, fresh_state, rows, slots, i)
        stream, row = _stream(seed, ids[i]), rows[slots[i]]
        for j in range(half):
            first, second = _draw(stream, j)
            row[2 * j] = low + first * (high - low)
            row[2 * j + 1] = low + second * (high - low)
        if width % 2:
            row[width - 1] = low + _draw(stream, half)[0] * (high - low)


@kernel(np.uint64, np.float64, np.float64, np.float64, *_ROWS)
def _fill_normal(
    seed: np.uint64,
    mean: float,
    std: float,
    bound: float,
    width: int,
    fresh_state: float,
    rows: Floats,
    slots: Slots,
    ids: Ints,
) -> None:
    """Marsaglia's polar method, skipping values beyond `bound` deviations."""
    for i in range(len(slots)):
        _begin(width, fresh_state, rows, slots, i)
        stream, row = _stream(seed, ids[i]), rows[slots[i]]
        filled = number = 0
        while filled < width:
            first, second = _draw(stream, number)
            number += 1
            x, y = 2.0 * first - 1.0, 2.0 * second - 1.0
            radius = x * x + y * y
            if 0.0 < radius < 1.0:
                scale = math.sqrt(-2.0 * _log(radius) / radius)
                for value in (x * scale, y * scale):
                    if filled < width and abs(value) <= bound:
                        row[filled] = mean + std * value
                        filled += 1


def filler(initializer: init.Initializer, seed: int, width: int, fresh_state: float) -> Fill:
    """A function that fills `rows[slots]` for `ids`: `width` values, and then `fresh_state` for the rest."""
    key = np.uint64(seed)
    match initializer:
        case init.Uniform(low, high):
            return partial(_fill_uniform, key, low, high, width, fresh_state)
        case init.Normal(mean, std):
            return partial(_fill_normal, key, mean, std, math.inf, width, fresh_state)
        case init.TruncatedNormal(mean, std):
            return partial(_fill_normal, key, mean, std, 2.0, width, fresh_state)
        case init.Zeros() | init.Ones() | init.Constant():
            return partial(_fill_constant, initializer.value, width, fresh_state)
    raise TypeError(initializer)
