"""A staged lookup as a piece of torch's graph, in which the accelerator repeats, pools and sums.

    anchor ──▶ _Rows ──▶ a matrix per table ──▶ embedding_bag per group ──▶ _Apart ──▶ one output per feature

Only the matrices and their gradients cross to and from the host.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from embedps._calls.fetch import Fetched
from embedps._calls.gradient import SparseGradient, Term
from embedps._core.jit import Floats, Slots
from embedps.torch._anchors import from_lookup
from embedps.torch._autograd import SECOND_BACKWARD, Recorder
from embedps.torch._staging import Group, Staged, host_buffer


@dataclass
class _Tape:
    """Users keep old losses, so a backward pass leaves nothing large here."""

    fetched: Fetched | None
    places: list[Slots]
    record: Recorder
    # The features that have had a gradient, and in which backward pass.
    reached: set[int] = field(default_factory=set)
    task: int | None = None


def to_device(buffer: Tensor, device: torch.device) -> Tensor:
    return buffer.to(device, non_blocking=True)


def to_host(gradients: Sequence[Tensor]) -> list[Floats]:
    sizes = [each.numel() for each in gradients]
    buffer = host_buffer(sum(sizes), torch.float32, gradients[0].device)
    # One copy, so one wait for the device.
    buffer.copy_(torch.cat([each.flatten() for each in gradients]))
    return [piece.numpy() for piece in buffer.split(sizes)]


def expand(
    staged: Staged, device: torch.device, scores: Sequence[Tensor | None], anchor: Tensor, record: Recorder
) -> Sequence[Tensor]:
    """The embeddings. If `anchor` requires a gradient, backward gives `record` the tables'."""
    fetched, specs = staged.fetched, staged.fetched.tables.specs
    floats, integers = to_device(staged.floats, device), to_device(staged.integers, device)
    matrices: Any = [
        floats[span].view(-1, spec._width) for span, spec in zip(staged.spans, specs, strict=True)
    ]
    tape = _Tape(fetched, staged.places, record)
    tracked = _Rows.apply(tape, matrices, anchor)
    outputs: dict[int, Tensor] = {}
    for group in staged.groups:
        weights = (
            floats[group.scores] if fetched.features[group.features[0]].input.scores is not None else None
        )
        if weights is not None and (given := scores[group.features[0]]) is not None and given.requires_grad:
            weights = _tied(weights, given, fetched.features[group.features[0]].input.padding)
        matrix = tracked[group.table] if group.graded else tracked[group.table].detach()
        bags = _pooled(group, matrix, integers, weights, floats[group.divisors])
        shapes = [
            fetched.features[each].input.shape + specs[group.table].value_shape for each in group.features
        ]
        outputs.update(zip(group.features, _Apart.apply(tape, group, shapes, bags), strict=True))
    return [outputs[position] for position in range(len(outputs))]


def _tied(weights: Tensor, given: Tensor, padding: Any) -> Tensor:
    """The scores as they were at the lookup, which pass their gradient to the caller's tensor."""
    if padding is not None:
        given = given[torch.from_numpy(np.flatnonzero(~padding)).to(given.device)]
    return weights + (given - given.detach()).to(weights)


def _pooled(
    group: Group, matrix: Tensor, integers: Tensor, weights: Tensor | None, divisors: Tensor
) -> Tensor:
    indices, offsets = integers[group.indices], integers[group.offsets]
    if group.is_max and weights is not None:
        matrix, weights = matrix.index_select(0, indices) * weights[:, None], None
        indices = torch.arange(len(indices), dtype=indices.dtype, device=indices.device)
    mode = "max" if group.is_max else "sum"
    bags = embedding_bag(
        indices, matrix, offsets, mode=mode, per_sample_weights=weights, include_last_offset=True
    )
    return bags / divisors[:, None] if len(divisors) else bags


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, matrices: list[Tensor], anchor: Tensor) -> tuple[Tensor, ...]:
        ctx.tape, ctx.zero = tape, from_lookup(anchor)
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in matrices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, Tensor]:
        tape: _Tape = ctx.tape
        fetched, places = tape.fetched, tape.places
        if fetched is None:
            raise RuntimeError(SECOND_BACKWARD)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            tape.fetched, tape.places = None, []
        if given := {table: each for table, each in enumerate(gradients) if each is not None}:
            sums = zip(given, to_host(list(given.values())), strict=True)
            tape.record([_sparse(fetched, table, places[table], each, tape.reached) for table, each in sums])
        # DistributedDataParallel waits for a gradient of every parameter.
        return None, None, ctx.zero.clone()


def _sparse(fetched: Fetched, table: int, places: Slots, sums: Floats, reached: set[int]) -> SparseGradient:
    routes, values = fetched.routes, sums.reshape(len(places), *fetched.tables.specs[table].value_shape)
    counts = routes.counts[:, table].copy()
    own = {position for position, feature in enumerate(fetched.features) if feature.table == table}
    # An unused feature must leave its rows alone; a gradient of zeros would move them under Adam.
    if not own <= reached:
        kept = routes.reached_by([fetched.features[position].span for position in own & reached])
        counts, values, places = (
            routes.only(kept).counts[:, table],
            values[kept[places]],
            places[kept[places]],
        )
    term = Term(routes.ids[places], values, counts, fetched.fences[:, table].copy())
    return SparseGradient._of(fetched.tables.origins[table], [term])


class _Apart(torch.autograd.Function):
    """Cuts a group's bags into outputs that may be changed in place, and notes which get a gradient."""

    @staticmethod
    def forward(
        ctx: Any, tape: _Tape, group: Group, shapes: list[tuple[int, ...]], bags: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.tape, ctx.group, ctx.shape = tape, group, bags.shape
        ctx.sizes = sizes = list(map(math.prod, shapes))
        ctx.set_materialize_grads(False)
        pieces = bags.detach().flatten().unsafe_split_with_sizes(sizes)
        return tuple(piece.view(shape).detach() for piece, shape in zip(pieces, shapes, strict=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None, Tensor | None]:
        tape, given = ctx.tape, [each for each in gradients if each is not None]
        if not given:
            return None, None, None, None
        if tape.task != (task := torch._C._current_graph_task_id()):
            tape.task, tape.reached = task, set()
        if ctx.group.graded:
            pairs = zip(ctx.group.features, gradients, strict=True)
            tape.reached |= {position for position, each in pairs if each is not None}
        flat = [
            given[0].new_zeros(size) if each is None else each.flatten()
            for each, size in zip(gradients, ctx.sizes, strict=True)
        ]
        return None, None, None, (torch.cat(flat) if len(flat) > 1 else flat[0]).view(ctx.shape)
