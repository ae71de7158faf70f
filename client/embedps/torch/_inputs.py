"""Tensors, bags and jagged tensors, as the arrays and records that the client takes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedps import schema
from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_ids


class OutOfRange(InvalidArgument, IndexError):
    """torch raises the latter."""


class Input(NamedTuple):
    """One feature of a batch."""

    ids: Any
    # None if the ids were no tensor.
    device: torch.device | None = None
    # The record's scores, flat and still in their graph.
    scores: Tensor | None = None


def _on_host(given: Any) -> Any:
    return given.numpy(force=True) if isinstance(given, Tensor) and not given.is_floating_point() else given


def _device(given: Any) -> torch.device | None:
    return given.device if isinstance(given, Tensor) else None


def _lists(ids: Any, lengths: Any, scores: Tensor | None, device: torch.device | None) -> Input:
    if scores is None:
        return Input(schema.id_list(ids, lengths), device)
    numbers = scores.detach().float().numpy(force=True)
    return Input(schema.id_score_list(ids, numbers, lengths), device, scores)


def read_feature(given: Any) -> Input:
    """A tensor, a jagged one of torch's or TorchRec's, or anything that the client takes."""
    if isinstance(given, Tensor) and given.is_nested:
        lists = given.unbind()
        return _lists(_on_host(torch.cat(lists)), [len(each) for each in lists], None, given.device)
    if hasattr(given, "weights_or_none"):
        ids = given.values()
        return _lists(_on_host(ids), _on_host(given.lengths()), given.weights_or_none(), ids.device)
    return Input(_on_host(given), _device(given))


def read_bags(given: Any, offsets: Any, weights: Tensor | None, include_last_offset: bool) -> Input:
    """The arguments of `nn.EmbeddingBag.forward`."""
    feature = read_feature(given)
    if isinstance(feature.ids, schema.Field):
        if offsets is not None or weights is not None:
            raise InvalidArgument("EmbeddingBag: a jagged input takes no offsets or per_sample_weights")
        return feature
    ids = as_ids(feature.ids, "EmbeddingBag: input")
    if weights is not None and not (isinstance(weights, Tensor) and weights.shape == ids.shape):
        got = tuple(weights.shape) if isinstance(weights, Tensor) else type(weights).__name__
        raise InvalidArgument(
            f"EmbeddingBag: per_sample_weights: expected a tensor of shape {ids.shape}, got {got}"
        )
    if ids.ndim != (2 if offsets is None else 1):
        raise InvalidArgument(
            "EmbeddingBag: expected 1-D input with offsets or 2-D input without, "
            f"got shape {ids.shape} {'without' if offsets is None else 'with'} offsets"
        )
    if offsets is None and weights is None:
        return Input(ids, feature.device)
    if offsets is None:
        lengths = np.full(len(ids), ids.shape[1])
    else:
        lengths = _lengths(offsets, len(ids), include_last_offset)
    used = int(lengths.sum())
    scores = None if weights is None else weights.reshape(-1)[:used]
    return _lists(ids.reshape(-1)[:used], lengths, scores, feature.device)


def _lengths(offsets: Any, count: int, include_last_offset: bool) -> Any:
    bounds = as_ids(_on_host(offsets), "EmbeddingBag: offsets")
    if bounds.ndim != 1:
        raise InvalidArgument(f"EmbeddingBag: offsets: expected one dimension, got shape {bounds.shape}")
    lengths = np.diff(bounds, append=count)
    if len(bounds) and (bounds[0] != 0 or bounds.min() < 0 or lengths.min() < 0):
        raise InvalidArgument(
            f"EmbeddingBag: offsets: expected them to start at 0, never fall and not pass the {count} ids, "
            f"got {np.array2string(bounds, threshold=12)}"
        )
    return lengths[:-1] if include_last_offset else lengths


def by_key(batch: Any, names: Collection[str]) -> Any:
    """A `KeyedJaggedTensor` as a dict of the features in `names`. Any other batch stays as it is."""
    # A tuple, since torch 2.6 cannot export through a union.
    if isinstance(batch, (Mapping, schema.Field)) or not hasattr(batch, "weights_or_none"):
        return batch
    keys, ids, weights = list(batch.keys()), batch.values(), batch.weights_or_none()
    flat, lengths = _on_host(ids), _on_host(batch.lengths()).reshape(-1)
    # Keys may differ in their number of samples.
    strides = batch.stride_per_key() if hasattr(batch, "stride_per_key") else None
    pieces = np.split(lengths, np.cumsum(strides)[:-1] if strides else max(len(keys), 1))
    # A batch may hold each distinct list once, and say which is each sample's.
    inverse = batch.inverse_indices_or_none() if hasattr(batch, "inverse_indices_or_none") else None
    features, start = {}, 0
    for key, piece in zip(keys, pieces, strict=False):
        span = slice(start, start + int(piece.sum()))
        if key in names:
            own, scores = flat[span], None if weights is None else weights[span]
            if inverse is not None:
                chosen, piece = _repeated(piece, _on_host(inverse[1][inverse[0].index(key)]))
                own, scores = own[chosen], None if scores is None else scores[torch.from_numpy(chosen)]
            features[key] = _lists(own, piece, scores, ids.device)
        start = span.stop
    return features


def _repeated(lengths: Any, order: Any) -> tuple[Any, Any]:
    """The positions of the ids, and the lengths, of these lists taken in that order."""
    if len(order) and not 0 <= order.min() <= order.max() < len(lengths):
        raise InvalidArgument(f"batch: expected inverse indices from 0 to {len(lengths) - 1}")
    taken = lengths[order].astype(np.int64)
    shifts = (np.cumsum(lengths, dtype=np.int64) - lengths)[order] - (np.cumsum(taken) - taken)
    return np.arange(taken.sum()) + np.repeat(shifts, taken), taken
