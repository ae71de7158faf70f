"""Modules that give the rows of ids without a cluster: from their own buffers, or from `Rows`."""

import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from embedps._core import packed_rows
from embedps._core.jit import Ints
from embedps._export.rows import Rows
from embedps.torch._tracing import refuse_tracing

# From flat ids to float32 of (ids, width).
Reader = Callable[[Tensor], Tensor]
_IDS_PER_BUCKET, _TRIES = 2, 3


class BufferedRows(nn.Module):
    """Only operations that `torch.export` and ONNX have, where neither has a hash table or a sorted search.

    Rows are sorted by their id modulo a prime. An id is compared with a few, from its bucket's start.
    """

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        version = rows._map
        self.value_shape, self.dtype = version.shape, version.dtype
        slots = version.live()
        ids = version.ids_of(slots)
        self.buckets, sizes = _fewest_per_bucket(ids)
        self.window, order = max(int(sizes.max()), 1), np.argsort(ids % self.buckets)
        # The last row is zeros, for absent ids. The spare keys at the end lead there too.
        packed = version.packed(np.append(slots[order], np.int32(-1)))
        columns = packed_rows.parts(packed, version.width, version.dtype) | {
            "keys": np.append(ids[order], np.zeros(self.window, np.int64)),
            "starts": (np.cumsum(sizes) - sizes).astype(np.int32),
        }
        for name, column in columns.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(column)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Like a table's rows, these move with the model and do not change their dtype with it."""
        return super()._apply(lambda each: each.to(fn(each[:0]).device), recurse)

    def reader(self) -> Reader:
        return self

    def forward(self, ids: Tensor) -> Tensor:
        columns: dict[str, Tensor] = {name: getattr(self, name) for name in self._buffers}
        absent = columns["keys"].shape[0] - self.window
        places = columns["starts"].index_select(0, ids % self.buckets).long()[:, None]
        places = places + torch.arange(self.window, device=ids.device)
        found = torch.where(columns["keys"][places] == ids[:, None], places, absent).amin(1).clamp(max=absent)
        if self.dtype != "int8":
            return columns["embedding"].index_select(0, found).float()
        codes, scale, offset = (
            columns[name].index_select(0, found).float() for name in ("codes", "scale", "offset")
        )
        return codes * scale[:, None] + offset[:, None]

    def extra_repr(self) -> str:
        return f"{len(self.get_buffer('keys')) - self.window} of shape {self.value_shape}, {self.dtype}"


def _fewest_per_bucket(ids: Ints) -> tuple[int, Ints]:
    """Ids in even steps of one prime would all share a bucket."""
    tried: list[tuple[int, Ints]] = []
    number = max(len(ids) // _IDS_PER_BUCKET, 2)
    while len(tried) < _TRIES:
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            tried.append((number, np.bincount(ids % number, minlength=number)))
        number += 1
    return min(tried, key=lambda each: each[1].max())


class LiveRows(nn.Module):
    """Reads `rows` as they are at each call. They are not in the state dict."""

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        self.rows = rows

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.rows.value_shape

    def reader(self) -> Reader:
        """Of one version, however often it is called."""
        version, absent = self.rows._map, self.rows.default_value

        @torch.compiler.disable
        def read(ids: Tensor) -> Tensor:
            refuse_tracing(self, ids)
            slots = version.find(ids.contiguous().numpy(force=True))
            return torch.from_numpy(version.rows(slots, absent)).to(ids.device)

        return read

    def __deepcopy__(self, _memo: object) -> "LiveRows":
        """A copy of a model shares the rows, and goes on following."""
        return LiveRows(self.rows)

    def extra_repr(self) -> str:
        return repr(self.rows)


def salted(ids: Tensor, key: int) -> Tensor:
    """`hash_ids` for integers. `key` is the salt's."""

    def shifted(bits: Tensor, count: int) -> Tensor:
        return (bits >> count) & ((1 << 64 - count) - 1)

    bits = ids ^ _signed(key)
    bits = (bits ^ shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ shifted(bits, 31)


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)
