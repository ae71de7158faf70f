"""The modules that `convert` puts in place of torch's. They give what those gave, in the model's dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedps._api.table import Table
from embedps._calls.fetch import FeatureQuery
from embedps._calls.inputs import read_ids
from embedps._core.errors import InvalidArgument
from embedps.torch._anchors import accumulates
from embedps.torch._autograd import Recorder
from embedps.torch._base import TableModule
from embedps.torch._inputs import Input, OutOfRange, read_bags, read_feature
from embedps.torch._joint_lookup import JointLookups
from embedps.torch._modules import Embedding, EmbeddingBag
from embedps.torch._placeholder import plain
from embedps.torch._request import Prefetched, Request
from embedps.torch._weights import load_weight

# Makes a call's output of the looked-up rows.
_Finish = Callable[[Tensor], Tensor]


class _Converted(TableModule):
    _is_converted = True
    table: Table

    def _adopt(self, original: Any, joint: JointLookups, tied: "_Converted | None") -> None:
        """A module whose weight was tied to an earlier one's leaves anchor and gradients to that."""
        weight = original.weight
        self.num_embeddings, self.sparse = original.num_embeddings, original.sparse
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, original.norm_type, False
        self._joint, self._neglect = joint, joint.modules[0]._neglect if joint.modules else self._neglect
        number = torch.zeros(1, dtype=weight.dtype, device="cpu" if weight.is_meta else weight.device)
        self.anchor = nn.Parameter(number, weight.requires_grad and self.table.requires_grad)
        self.training, self.tied = original.training, tied
        joint.modules.append(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "reset_parameters"):
            raise AttributeError(
                f"a converted embedding has no {name}, since its rows are in table {self.table.name!r}; "
                "use embedps.torch.read_weight and load_weight, or keep it out with min_rows"
            )
        return super().__getattr__(name)

    def _holder(self) -> TableModule:
        return self if self.tied is None else self.tied

    def _query(self, given: Input) -> FeatureQuery:
        table, feature = self.table, self._feature
        read, limit = read_ids(given.ids, "input", feature.pooling, feature.padding_id), table.spec.index_num
        # A negative id is a large one without its sign.
        if limit is not None and (worst := read.ids.view(np.uint64).max(initial=0)) >= limit:
            raise OutOfRange(
                f"index out of range: table {table.name!r} has the ids 0 to {limit - 1}, "
                f"got {worst.astype(np.int64)}; convert with a capacity to take any"
            )
        return FeatureQuery(table._key, read)

    def _request_for(self, given: Input) -> Request:
        return Request(self.table._connection, [self._query(given)], [given])

    def _call(self, given: Input, finish: _Finish) -> Tensor:
        holder = self._holder()
        # Scores need their gradient from this very node, and a module that is alone has nobody to wait for.
        if (given.scores is not None and given.scores.requires_grad) or len(self._joint.modules) == 1:
            return finish(holder._look_up(self._request_for(given))[0].to(holder.anchor.dtype))
        device = given.device or holder.anchor.device
        return finish(self._joint.add(holder, self.training, self._query(given), device))

    def _recorder(self, anchor: Tensor) -> Recorder:
        if not (anchor.requires_grad and torch.is_grad_enabled()):
            return self._record
        node = torch.autograd.graph.get_gradient_edge(anchor).node
        return lambda gradients: self._record(gradients) if accumulates(node) else None

    def _start(self, given: Input, finish: _Finish) -> Prefetched:
        return _Prefetched(self, self._holder()._prefetch(self._request_for(given))._request, finish)

    def _end(self, prefetched: Any) -> Tensor:
        request, holder = self._redeem(prefetched), self._holder()
        return prefetched.finish(holder._look_up(request)[0].to(holder.anchor.dtype))

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """The state of the model before it was converted loads too: its weight goes into the table."""
        if (weight := state.get(f"{prefix}weight")) is not None:
            if len(weight) != self.num_embeddings:
                raise InvalidArgument(
                    f"load_state_dict: {prefix}weight: expected {self.num_embeddings} rows, got {len(weight)}"
                )
            load_weight(self.table, weight)
            del state[f"{prefix}weight"]
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *arguments)


class _Prefetched(Prefetched):
    def __init__(self, module: object, request: Request, finish: _Finish) -> None:
        super().__init__(module, request)
        self.finish = finish


class ConvertedEmbedding(_Converted, Embedding):
    def __init__(self, original: Any, table: Table, joint: JointLookups, tied: Any) -> None:
        padding = self._padding_row = original.padding_idx
        # torch gives the padding's row, whatever it holds. Where it could be evicted, zeros need no row.
        if padding is not None and table.spec.capacity is not None and not table.get(padding, False).any():
            self._padding_row = None
        Embedding.__init__(self, table, padding if self._padding_row is None else None)
        self._adopt(original, joint, tied)

    @property
    def padding_idx(self) -> int | None:
        return super().padding_idx if self._padding_row is None else self._padding_row

    def _read(self, input: Any) -> tuple[Input, _Finish]:
        self._refuse_tracing(input)
        is_nested = isinstance(input, Tensor) and input.is_nested
        if is_nested and (input.layout != torch.jagged or input.lengths() is not None):
            raise InvalidArgument("Embedding: expected a nested tensor to be jagged and contiguous")
        ids = input.values() if is_nested else input
        given, padding = read_feature(ids), None
        if self._padding_row is not None:
            padding = torch.as_tensor(ids)[..., None] == self._padding_row

        def finish(rows: Tensor) -> Tensor:
            if padding is not None and rows.requires_grad:
                rows = torch.where(padding.to(rows.device), rows.detach(), rows)
            return torch.nested.nested_tensor_from_jagged(plain(rows), input.offsets()) if is_nested else rows

        return given, finish

    @torch.compiler.disable
    def forward(self, input: Tensor | Prefetched) -> Tensor:
        return self._end(input) if isinstance(input, Prefetched) else self._call(*self._read(input))

    @torch.compiler.disable
    def prefetch(self, input: Tensor) -> Prefetched:
        return self._start(*self._read(input))


class ConvertedEmbeddingBag(_Converted, EmbeddingBag):
    def __init__(self, original: Any, table: Table, joint: JointLookups, tied: Any) -> None:
        options = {"include_last_offset": original.include_last_offset, "padding_idx": original.padding_idx}
        EmbeddingBag.__init__(self, table, original.mode, **options)
        self._adopt(original, joint, tied)

    def _read(self, input: Any, offsets: Any, weights: Any) -> tuple[Input, _Finish]:
        self._refuse_tracing(input)
        return read_bags(input, offsets, plain(weights), self.include_last_offset), lambda rows: rows

    @torch.compiler.disable
    def forward(
        self,
        input: Tensor | Prefetched,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        if isinstance(input, Prefetched):
            self._check_alone(offsets, per_sample_weights)
            return self._end(input)
        return self._call(*self._read(input, offsets, per_sample_weights))

    @torch.compiler.disable
    def prefetch(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Prefetched:
        return self._start(*self._read(input, offsets, per_sample_weights))
