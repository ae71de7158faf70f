"""The modules of a model for inference. They give what ours give in `eval()`, by torch's own operations."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from embedps._api.features import Feature
from embedps._api.lookup import by_feature
from embedps._calls.inputs import read_ids
from embedps._core.errors import InvalidArgument
from embedps._core.hashing import hash_ids, salt_key
from embedps._core.ids import as_ids
from embedps.torch._inputs import Input, OutOfRange, by_key, read_bags, read_feature
from embedps.torch._local_rows import BufferedRows, LiveRows, Reader, salted

Source = BufferedRows | LiveRows


class FrozenFeature(nn.Module):
    """One feature's way from its input to its output."""

    def __init__(self, source: Source, feature: Feature, index_num: int | None = None) -> None:
        super().__init__()
        self.source, self.index_num = source, index_num
        self.pooling, self.padding_id, self.salt = feature.pooling, feature.padding_id, feature.salt
        # As the live modules have them, for code that asks.
        self.padding_idx, self.mode, shape = feature.padding_id, feature.pooling, source.value_shape
        self.embedding_dim = shape[0] if len(shape) == 1 else shape
        self._key = None if feature.salt is None else salt_key(feature.salt)
        # As it is after the salt.
        self._padding = None
        if feature.padding_id is not None:
            self._padding = int(
                feature.padding_id if feature.salt is None else hash_ids(feature.padding_id, feature.salt)
            )
        # Says on which device it is and, if `follows_dtype`, in which dtype.
        self.register_buffer("like", torch.zeros(0), persistent=False)
        self.like: Tensor
        self.follows_dtype = False

    def forward(self, input: Any, read: Reader | None = None) -> Tensor:
        read = read or self.source.reader()
        if not _is_plain(input):
            return self._from_host(read, input if isinstance(input, Input) else read_feature(input))
        if self.pooling is None:
            return self._shaped(self._rows(read, self._salted(input))[0], input.shape)
        if not input.ndim:
            raise InvalidArgument("input: pooling needs a list of ids or an axis to pool over, got one id")
        return self._over_last_axis(read, input, None)

    def _salted(self, ids: Tensor) -> Tensor:
        flat = ids.long().reshape(-1)
        return flat if self._key is None else salted(flat, self._key)

    def _rows(self, read: Reader, ids: Tensor, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For flat ids: their rows, and which are no padding."""
        counted = torch.ones_like(ids, dtype=torch.bool) if self._padding is None else ids != self._padding
        # A graph cannot raise. There, such an id is absent.
        is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        limit = self.index_num
        if limit is not None and is_eager and (odd := counted & ((ids < 0) | (ids >= limit))).any():
            raise OutOfRange(f"index out of range: expected ids from 0 to {limit - 1}, got {ids[odd][0]}")
        rows = read(ids) if scores is None else read(ids) * scores.float().reshape(-1, 1)
        return rows if self._padding is None else torch.where(counted[:, None], rows, 0.0), counted

    def _over_last_axis(self, read: Reader, ids: Tensor, scores: Tensor | None) -> Tensor:
        rows, counted = self._rows(read, self._salted(ids), scores)
        rows, counted = rows.reshape(*ids.shape, rows.shape[1]), counted.reshape(*ids.shape, 1)
        if self.pooling == "max":
            # One more, so that an empty list has a maximum.
            rows = nn.functional.pad(torch.where(counted, rows, -math.inf), (0, 0, 0, 1), value=-math.inf)
        pooled = rows.amax(-2) if self.pooling == "max" else rows.sum(-2)
        return self._shaped(self._finished(pooled, counted.float().sum(-2)), ids.shape[:-1])

    def _over_lists(self, read: Reader, ids: Tensor, ends: Tensor, scores: Tensor | None) -> Tensor:
        """(lists, width), for flat ids. Those past the last end fall into a spare list."""
        rows, counted = self._rows(read, ids, scores)
        lists = ends.shape[0]
        bag = ids.new_zeros(ids.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1, None]
        lengths = rows.new_zeros(lists + 1, 1).scatter_add(0, bag, counted.float()[:, None])
        pooled, bag = rows.new_zeros(lists + 1, rows.shape[1]), bag.expand(-1, rows.shape[1])
        if self.pooling == "max":
            pooled = (pooled - math.inf).scatter_reduce(
                0, bag, torch.where(counted[:, None], rows, -math.inf), "amax"
            )
        else:
            pooled = pooled.scatter_add(0, bag, rows)
        return self._finished(pooled, lengths)[:-1]

    def _finished(self, pooled: Tensor, lengths: Tensor) -> Tensor:
        if self.pooling == "max":
            return torch.where(lengths > 0, pooled, 0.0)
        if self.pooling in ("mean", "sqrtn"):
            return pooled / (lengths if self.pooling == "mean" else lengths.sqrt()).clamp(min=1)
        return pooled

    def _shaped(self, rows: Tensor, shape: Any) -> Tensor:
        rows = rows.reshape((*shape, *self.source.value_shape))
        return rows.to(self.like.dtype) if self.follows_dtype else rows

    @torch.compiler.disable
    def _from_host(self, read: Reader, given: Input) -> Tensor:
        """Text, records and jagged tensors are read as the client reads them."""
        found = read_ids(given.ids, "input", self.pooling, self.padding_id, self.salt)
        device = given.device or self.like.device
        ids, scores = torch.tensor(found.ids, device=device), given.scores
        if scores is None and found.scores is not None:
            scores = torch.tensor(found.scores, device=device)
        if found.offsets is None:
            return self._shaped(self._rows(read, ids)[0], found.shape)
        ends = torch.tensor(as_ids(found.offsets[1:]), device=device)
        return self._shaped(self._over_lists(read, ids, ends, scores), found.shape)

    def extra_repr(self) -> str:
        settings = {"pooling": self.pooling, "padding_id": self.padding_id, "salt": self.salt}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items() if value is not None)


def _is_plain(given: Any) -> bool:
    """Whether it is a dense tensor of ids."""
    if not isinstance(given, Tensor) or given.is_nested:
        return False
    return not (given.is_floating_point() or given.dtype == torch.bool)


class FrozenEmbedding(FrozenFeature):
    # Whether jagged ids give jagged rows, as with torch's own.
    keeps_jagged = False

    def forward(self, input: Any, read: Reader | None = None) -> Tensor:
        if self.keeps_jagged and isinstance(input, Tensor) and input.is_nested:
            offsets = input.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(super().forward(input.values()), offsets)
        return super().forward(input, read)


class FrozenEmbeddingBag(FrozenFeature):
    include_last_offset = False

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Tensor | None = None) -> Tensor:
        read, weights = self.source.reader(), per_sample_weights
        fits = _is_plain(input) and (weights is None or weights.shape == input.shape)
        if fits and offsets is None and input.ndim == 2:
            return self._over_last_axis(read, input, weights)
        # Outside a graph, the client's reader checks the offsets.
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if fits and is_traced and _is_plain(offsets) and input.ndim == offsets.ndim == 1:
            ends = offsets.long()[1:]
            if not self.include_last_offset:
                ends = torch.cat([ends, ends.new_zeros(1) + input.shape[0]])
            return self._shaped(self._over_lists(read, self._salted(input), ends, weights), ends.shape)
        return self._from_host(read, read_bags(input, offsets, weights, self.include_last_offset))


class FrozenEmbeddingCollection(nn.Module):
    def __init__(self, features: Mapping[str, FrozenFeature]) -> None:
        super().__init__()
        # A feature's name may be anything, and a submodule's may not.
        self.names, self.features = list(features), nn.ModuleList(features.values())
        # For each feature, the first that has the same source.
        sources = [each.source for each in features.values()]
        self._firsts = list(map(sources.index, sources))

    def forward(self, batch: Any) -> dict[str, Tensor]:
        features: list[Any] = list(self.features)
        readers = {first: features[first].source.reader() for first in set(self._firsts)}
        given = by_feature(by_key(batch, self.names), self.names, "batch")
        return {name: features[i](given[i], readers[self._firsts[i]]) for i, name in enumerate(self.names)}
