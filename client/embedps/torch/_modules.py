"""The modules. Dynamo leaves their calls out of its graphs, as they talk to the shards.

Given `Rows` in place of a table, each constructor gives a module that only reads those.
"""

from typing import Any

import torch
from torch import Tensor

from embedps._api.features import Feature, Features
from embedps._api.local_features import LocalFeatures
from embedps._api.lookup import by_feature
from embedps._api.table import Table
from embedps._calls.inputs import POOLINGS
from embedps._core.checks import flag
from embedps._core.errors import InvalidArgument
from embedps._export.rows import Rows
from embedps.torch._base import TableModule
from embedps.torch._frozen import (
    FrozenEmbedding,
    FrozenEmbeddingBag,
    FrozenEmbeddingCollection,
    FrozenFeature,
)
from embedps.torch._inputs import Input, by_key, read_bags, read_feature
from embedps.torch._local_rows import LiveRows
from embedps.torch._request import Prefetched, Request


class _SingleTable(TableModule):
    def __init__(self, table: Table, pooling: str | None, padding_idx: int | None) -> None:
        if isinstance(table, Rows):
            raise InvalidArgument(
                f"{type(self).__name__}: only Embedding and EmbeddingBag themselves take Rows"
            )
        if not isinstance(table, Table):
            raise InvalidArgument(
                f"{type(self).__name__}: expected a table from client.create_table, got {table!r:.80}"
            )
        self._feature = Feature(table.name, pooling, padding_id=padding_idx)
        super().__init__(Features(table._connection, {"input": self._feature}, {table.name: table}))

    @property
    def table(self) -> Table:
        return self._features.tables[str(self._feature.table)]

    @property
    def embedding_dim(self) -> int | tuple[int, ...]:
        return self.table.spec.dim

    @property
    def padding_idx(self) -> int | None:
        return self._feature.padding_id  # type: ignore[return-value]

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, dim={self.embedding_dim}{padding}"


class Embedding(_SingleTable):
    """`nn.Embedding` on a table: ids of any shape give float32 of shape `(*input.shape, dim)`.

    `padding_idx` is a literal id, -1 included: it reads as zeros and is never trained.
    """

    def __new__(cls, table: Any = None, padding_idx: Any = None, *_: Any, **__: Any) -> Any:
        if cls is Embedding and isinstance(table, Rows):
            return FrozenEmbedding(LiveRows(table), Feature(table, padding_id=padding_idx))
        return super().__new__(cls)

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        super().__init__(table, None, padding_idx)

    @torch.compiler.disable
    def forward(self, input: Tensor | Prefetched) -> Tensor:
        if isinstance(input, Prefetched):
            return self._look_up(self._redeem(input))[0]
        self._refuse_tracing(input)
        return self._look_up(self._request([read_feature(input)]))[0]

    @torch.compiler.disable
    def prefetch(self, input: Tensor) -> Prefetched:
        """Start the lookup of a later forward pass. The rows miss the steps taken in between."""
        return self._prefetch(self._request([read_feature(input)]))


class EmbeddingBag(_SingleTable):
    """`nn.EmbeddingBag` on a table: float32 of shape `(bags, dim)`, with zeros for an empty bag.

        input    4  5  6       three bags, the second of them empty; with `include_last_offset`,
        offsets  0  2  2       a fourth offset, 3, says where the last one ends

    A 2-D input has one bag per row. `mode` is "sum", "mean", "sqrtn" or "max", and `per_sample_weights`
    work with each. `padding_idx` is a literal id that is left out of its bag.
    """

    def __new__(cls, table: Any = None, mode: Any = "mean", *_: Any, **options: Any) -> Any:
        if cls is EmbeddingBag and isinstance(table, Rows):
            return _bag_of_rows(table, mode, *_, **options)
        return super().__new__(cls)

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        _check_mode(mode)
        super().__init__(table, mode, padding_idx)
        self.include_last_offset = flag(include_last_offset, "EmbeddingBag: include_last_offset")

    @property
    def mode(self) -> str:
        return str(self._feature.pooling)

    @torch.compiler.disable
    def forward(
        self,
        input: Tensor | Prefetched,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(input, Prefetched):
            return self._look_up(self._bags(input, offsets, per_sample_weights))[0]
        self._check_alone(offsets, per_sample_weights)
        return self._look_up(self._redeem(input))[0]

    def _check_alone(self, offsets: Tensor | None, weights: Tensor | None) -> None:
        if offsets is not None or weights is not None:
            raise InvalidArgument(
                "EmbeddingBag: give offsets and per_sample_weights to prefetch, not with its result"
            )

    @torch.compiler.disable
    def prefetch(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Prefetched:
        """Start the lookup of a later forward pass. The rows miss the steps taken in between."""
        return self._prefetch(self._bags(input, offsets, per_sample_weights))

    def _bags(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Request:
        self._refuse_tracing(input)
        return self._request([read_bags(input, offsets, weights, self.include_last_offset)])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _bag_of_rows(
    rows: Rows, mode: str, *, include_last_offset: bool = False, padding_idx: int | None = None
) -> FrozenEmbeddingBag:
    _check_mode(mode)
    bag = FrozenEmbeddingBag(LiveRows(rows), Feature(rows, mode, padding_id=padding_idx))
    bag.include_last_offset = flag(include_last_offset, "EmbeddingBag: include_last_offset")
    return bag


def _check_mode(mode: str) -> None:
    if mode not in POOLINGS:
        raise InvalidArgument(f"EmbeddingBag: mode: expected one of {POOLINGS}, got {mode!r:.80}")


class EmbeddingCollection(TableModule):
    """A group from `client.features`: all its features in one request per shard, as a dict of tensors.

    A batch is a record, a TorchRec `KeyedJaggedTensor`, or a dict of tensors, jagged tensors, arrays and
    records.
    """

    def __new__(cls, features: Any = None, *_: Any, **__: Any) -> Any:
        if cls is EmbeddingCollection and isinstance(features, LocalFeatures):
            sources = {id(rows): LiveRows(rows) for rows in features._rows.values()}
            pairs = features.features.items()
            return FrozenEmbeddingCollection(
                {name: FrozenFeature(sources[id(each.table)], each) for name, each in pairs}
            )
        return super().__new__(cls)

    def __init__(self, features: Features) -> None:
        if not isinstance(features, Features):
            raise InvalidArgument(
                f"EmbeddingCollection: expected a group from client.features, got {features!r:.80}"
            )
        super().__init__(features)

    @property
    def features(self) -> Features:
        return self._features

    @torch.compiler.disable
    def forward(self, batch: Any) -> dict[str, Tensor]:
        request = self._redeem(batch) if isinstance(batch, Prefetched) else self._read(batch)
        return dict(zip(self._features.features, self._look_up(request), strict=True))

    @torch.compiler.disable
    def prefetch(self, batch: Any) -> Prefetched:
        """Start the lookup of a later forward pass. The rows miss the steps taken in between."""
        return self._prefetch(self._read(batch))

    def _read(self, batch: Any) -> Request:
        self._refuse_tracing(batch)
        names = list(self._features.features)
        given = by_feature(by_key(batch, names), names, "batch")
        return self._request([each if isinstance(each, Input) else read_feature(each) for each in given])

    def extra_repr(self) -> str:
        return f"features={list(self._features.features)}, tables={list(self._features.tables)}"
