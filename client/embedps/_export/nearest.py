"""Exact nearest neighbours, a block of rows and queries at a time."""

from typing import Any

import numpy as np

from embedps._calls.inputs import check_finite
from embedps._core.checks import whole_number
from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_array
from embedps._core.jit import Floats, Ints
from embedps._export.row_map import RowMap

METRICS = ("dot", "cosine")
_BLOCK_VALUES, _BLOCK_QUERIES = 1 << 20, 128


def nearest(rows: RowMap, queries: Any, k: int, metric: str) -> tuple[Ints, Floats]:
    k = min(whole_number(k, "nearest: k", 0), len(rows))
    if not isinstance(metric, str) or metric not in METRICS:
        raise InvalidArgument(f"nearest: metric: expected one of {METRICS}, got {metric!r:.80}")
    if hasattr(queries, "detach"):
        queries = queries.detach().float().cpu()
    given = as_array(queries, "nearest: queries")
    outer = given.shape[: given.ndim - len(rows.shape)]
    if given.dtype.kind not in "fiu" or given.shape != outer + rows.shape:
        raise InvalidArgument(
            f"nearest: expected queries of shape {rows.shape} each, got {given.dtype} of shape {given.shape}"
        )
    with np.errstate(all="ignore"):
        flat = np.ascontiguousarray(given, np.float32).reshape(-1, rows.width)
        check_finite(flat, "nearest: queries")
        ids, scores = np.empty((len(flat), k), np.int64), np.empty((len(flat), k), np.float32)
        for start in range(0, len(flat) if k else 0, _BLOCK_QUERIES):
            block = slice(start, start + _BLOCK_QUERIES)
            ids[block], scores[block] = _best(rows, flat[block], k, metric == "cosine")
    return ids.reshape(*outer, k), scores.reshape(*outer, k)


def _unit(rows: Floats) -> Floats:
    """Zeros stay zeros."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return (rows / np.where(norms > 0, norms, 1)[:, None]).astype(np.float32)


def _best(rows: RowMap, queries: Floats, k: int, is_cosine: bool) -> tuple[Ints, Floats]:
    queries, live = _unit(queries) if is_cosine else queries, rows.live()
    slots, scores = np.empty((len(queries), 0), np.int32), np.empty((len(queries), 0), np.float32)
    step = max(_BLOCK_VALUES // max(rows.width, len(queries)), 1)
    for start in range(0, len(live), step):
        values = rows.rows(piece := live[start : start + step])
        found = queries @ (_unit(values) if is_cosine else values).T
        found[np.isnan(found)] = -np.inf
        if scores.shape[1] == k:
            # Few rows can still make any query's list.
            wanted = (found > scores.min(axis=1, keepdims=True)).any(axis=0)
            found, piece = found[:, wanted], piece[wanted]
        slots, scores = np.hstack([slots, np.broadcast_to(piece, found.shape)]), np.hstack([scores, found])
        if scores.shape[1] > k:
            top = np.argpartition(scores, -k, axis=1)[:, -k:]
            slots, scores = np.take_along_axis(slots, top, 1), np.take_along_axis(scores, top, 1)
    ids = rows.ids_of(slots)
    order = np.lexsort((ids, -scores))
    return np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
