"""A lookup's distinct rows, and the way from them to its outputs, laid out on the host for an accelerator."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embedps._calls import batch_kernels
from embedps._calls.blocks import RoutedFeature
from embedps._calls.fetch import Fetched
from embedps._core.jit import Ints, Slots


class Group(NamedTuple):
    """Features of one table that one call on the device serves. An id that is not pooled is a bag of one."""

    table: int
    is_max: bool
    graded: bool
    # Positions in the lookup. A feature with scores is alone.
    features: list[int]
    # Spans of `Staged.integers`: each id's row in its table, and where each bag starts and the last ends.
    indices: slice
    offsets: slice
    # Spans of `Staged.floats`, which are empty if all would be 1.
    scores: slice
    divisors: slice


@dataclass(slots=True)
class Staged:
    fetched: Fetched
    # For each table, where in the routes its rows are; and their span in `floats`.
    places: list[Slots]
    spans: list[slice]
    groups: list[Group]
    floats: Tensor
    integers: Tensor


class _Packer:
    """Arrays that will follow one another in one buffer."""

    def __init__(self, size: int = 0) -> None:
        self.arrays: list[NDArray[Any]] = []
        self.size = size

    def add(self, *arrays: NDArray[Any]) -> slice:
        start = self.size
        self.arrays += arrays
        self.size += sum(map(len, arrays))
        return slice(start, self.size)

    def into(self, buffer: Tensor) -> Tensor:
        """They fill its end."""
        if self.arrays:
            np.concatenate(self.arrays, out=buffer.numpy()[self.size - sum(map(len, self.arrays)) :])
        return buffer


def host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned, so that the device copies it by itself."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type not in ("cpu", "meta"))


def stage(fetched: Fetched, device: torch.device) -> Staged:
    """While `fetched.rows` can be read."""
    rows, fetched.rows = fetched.rows, None
    assert rows is not None
    counts, widths = fetched.routes.counts, fetched.tables.widths
    table_of = np.repeat(np.tile(np.arange(len(widths), dtype=np.int16), len(counts)), counts.ravel())
    sizes = counts.sum(axis=0)
    places = np.split(np.argsort(table_of, kind="stable").astype(np.int32), np.cumsum(sizes)[:-1])
    row_of = np.empty(len(table_of), np.int32)
    for own in places:
        row_of[own] = np.arange(len(own), dtype=np.int32)
    stops = np.cumsum(sizes * widths).tolist()
    spans = list(map(slice, [0, *stops], stops))
    integers, factors = _Packer(), _Packer(stops[-1])
    groups = [_group(fetched, *each, row_of, integers, factors) for each in _alike(fetched).items()]
    floats = factors.into(host_buffer(factors.size, torch.float32, device))
    for own, span, width in zip(places, spans, widths.tolist(), strict=True):
        batch_kernels.gather(rows.addresses, own, floats.numpy()[span].reshape(-1, width))
    indices = integers.into(host_buffer(integers.size, torch.int32, device))
    return Staged(fetched, places, spans, groups, floats, indices)


def _alike(fetched: Fetched) -> dict[tuple[int, bool, bool, int], list[int]]:
    found: dict[tuple[int, bool, bool, int], list[int]] = {}
    for position, feature in enumerate(fetched.features):
        alone = -1 if feature.input.scores is None else position
        key = feature.table, feature.input.pooling == "max", fetched.is_graded(feature), alone
        found.setdefault(key, []).append(position)
    return found


def _group(
    fetched: Fetched,
    key: tuple[int, bool, bool, int],
    positions: list[int],
    row_of: Slots,
    integers: _Packer,
    factors: _Packer,
) -> Group:
    features = [fetched.features[position] for position in positions]
    indices, offsets, scores, divisors, start = [], [np.zeros(1, np.int64)], [], [], 0
    for feature in features:
        where, bounds = fetched.routes.where[feature.span], _bounds(feature)
        kept: Any = slice(None)
        if feature.input.padding is not None:
            kept = where >= 0
            bounds = np.append(0, np.cumsum(kept))[bounds]
        indices.append(row_of[where[kept]])
        offsets.append(start + bounds[1:])
        start += len(indices[-1])
        if feature.input.scores is not None:
            scores.append(feature.input.scores[kept])
        if any(each.input.pooling in ("mean", "sqrtn") for each in features):
            divisors.append(_divisors(feature.input.pooling, np.diff(bounds)))
    spans = integers.add(*indices), integers.add(*offsets), factors.add(*scores), factors.add(*divisors)
    return Group(*key[:3], positions, *spans)


def _bounds(feature: RoutedFeature) -> Ints:
    offsets = feature.input.offsets
    return np.arange(math.prod(feature.input.shape) + 1) if offsets is None else offsets


def _divisors(pooling: str | None, lengths: Ints) -> NDArray[np.float32]:
    sizes = np.maximum(lengths, 1).astype(np.float32)
    return sizes if pooling == "mean" else np.sqrt(sizes) if pooling == "sqrtn" else np.ones_like(sizes)
