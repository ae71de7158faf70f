"""A lookup in a local map, which gives what one in a table gives without training."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from embedps import schema
from embedps._calls import batch_kernels
from embedps._calls.blocks import RoutedFeature, aligned_floats
from embedps._calls.inputs import IdInput, output_record
from embedps._core.jit import Floats, Ints
from embedps._export.row_map import RowMap


class LocalLookup:
    """The result of `rows.lookup`. `embeddings` is float32 and the caller's; nothing is `evicted`."""

    def __init__(self, rows: RowMap, given: IdInput, absent: float) -> None:
        self._given, self._shape = given, rows.shape
        self.embeddings: Floats = _embeddings(rows, given, absent).reshape(given.shape + rows.shape)
        self.evicted: Ints = np.empty(0, np.int64)

    @cached_property
    def record(self) -> schema.Struct:
        """`Struct(ids, embeddings)`."""
        return output_record(self._given, self.embeddings, self.evicted, self._shape)

    def __repr__(self) -> str:
        return f"Lookup(embeddings of shape {self.embeddings.shape}, 0 evicted)"


def _embeddings(rows: RowMap, given: IdInput, absent: float) -> Floats:
    slots, where = rows.find(given.ids), np.arange(len(given.ids), dtype=np.int32)
    if given.offsets is None and given.padding is None:
        return rows.rows(slots, absent)
    if given.padding is not None:
        where[given.padding] = -1
    # Held, since the kernel gets only addresses.
    if rows.dtype == "float32":
        addresses = rows.addresses(slots, held := np.full(rows.width, absent, np.float32))
    else:
        held = rows.rows(slots, absent)
        addresses = batch_kernels.address(held.reshape(-1)) + 4 * rows.width * np.arange(len(slots))
    count = len(where) if given.offsets is None else len(given.offsets) - 1
    out = aligned_floats(count * rows.width).reshape(count, rows.width)
    located: Any = SimpleNamespace(addresses=addresses)
    RoutedFeature(given, 0, slice(None)).forward(located, where, out)
    return out
