"""The records that each call sends and receives."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from embedps._wire.layout import Layout
from embedps._wire.precision import ROW_DTYPES
from embedps.schema import List, Scalar, Struct


class CallLayouts(NamedTuple):
    request: Layout
    reply: Layout


class Layouts(NamedTuple):
    lookup: CallLayouts
    push: CallLayouts
    put: CallLayouts
    erase: CallLayouts
    contains: CallLayouts
    clear: CallLayouts
    export: CallLayouts


def layouts_for(shapes: Iterable[tuple[int, ...]], row_dtype: str = "float32") -> Layouts:
    """For a call on tables with these row shapes. If they differ, columns of rows are flat."""
    distinct = set(shapes)
    return _layouts(distinct.pop() if len(distinct) == 1 else (), row_dtype)


@lru_cache(maxsize=256)
def _layouts(shape: tuple[int, ...], row_dtype: str) -> Layouts:
    def call(request: Struct, reply: Struct) -> CallLayouts:
        return CallLayouts(Layout(request, is_reply=False), Layout(reply, is_reply=True))

    ids = ("ids", List(np.int64))
    evicted = ("evicted", List(np.int64))
    rounded = Scalar((ROW_DTYPES[row_dtype], shape))
    exact = Scalar((np.float32, shape))
    return Layouts(
        lookup=call(Struct(ids, ("reinit", List(np.int64))), Struct(("embeddings", rounded), evicted)),
        push=call(Struct(ids, ("gradients", rounded)), Struct(("applied", np.int64), ("stale", np.int64))),
        put=call(Struct(ids, ("values", exact)), Struct(evicted)),
        erase=call(Struct(ids), Struct(("erased", np.int64))),
        contains=call(Struct(ids), Struct(("present", np.bool_))),
        clear=call(Struct(), Struct(("erased", np.int64))),
        export=call(
            Struct(("since", np.int64)), Struct(("ids", np.int64), ("values", exact), ("erased", np.int64))
        ),
    )
