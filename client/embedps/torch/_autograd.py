"""A finished lookup as a piece of torch's graph.

    anchor ──▶ _Recording ──▶ _Embeddings ──▶ one output per feature
                    scores ──▶

There are two nodes so that a backward pass for the scores alone, such as `torch.autograd.grad`, never
reaches the one that records.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embedps._calls.backward import Backward, score_gradient
from embedps._calls.fetch import Fetched
from embedps._calls.gradient import SparseGradient
from embedps._core.jit import Floats
from embedps.torch._anchors import from_lookup

Recorder = Callable[[Sequence[SparseGradient]], None]
SECOND_BACKWARD = "Trying to backward through a lookup a second time; pass retain_graph=True the first time"


@dataclasses.dataclass
class _Tape:
    """What the two nodes share. Users keep old losses, so a backward pass leaves nothing large here."""

    fetched: Fetched | None
    record: Recorder
    backward: Backward | None = None


def attach(
    fetched: Fetched,
    devices: Sequence[torch.device],
    scores: Sequence[Tensor | None],
    anchor: Tensor,
    record: Recorder,
) -> Sequence[Tensor]:
    """The embeddings as tensors. If `anchor` requires a gradient, backward gives `record` the tables'."""
    outputs = [torch.from_numpy(each).to(on) for each, on in zip(fetched.embeddings, devices, strict=True)]
    if not torch.is_grad_enabled():
        return outputs
    tape = _Tape(dataclasses.replace(fetched, embeddings=[]), record)
    token = _Recording.apply(tape, anchor) if anchor.requires_grad else None
    return _Embeddings.apply(tape, outputs, token, *scores)


def _graded(fetched: Fetched) -> list[bool]:
    return [fetched.is_graded(feature) for feature in fetched.features]


class _Recording(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, anchor: Tensor) -> Tensor:
        ctx.tape = tape
        return torch.zeros_like(anchor)

    @staticmethod
    def backward(ctx: Any, zero: Tensor) -> tuple[None, Tensor]:
        backward, ctx.tape.backward = ctx.tape.backward, None
        if backward is not None and backward.tables:
            ctx.tape.record(list(backward.sparse().values()))
        # DistributedDataParallel waits for a gradient of every parameter.
        return None, from_lookup(zero)


class _Embeddings(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tape: _Tape, outputs: list[Tensor], token: Tensor | None, *scores: Tensor | None
    ) -> tuple[Tensor, ...]:
        assert tape.fetched is not None
        ctx.tape, ctx.zero = tape, None if token is None else token.detach()
        ctx.score_devices = [
            each.device if each is not None and each.requires_grad else None for each in scores
        ]
        # An unused feature must leave its rows alone; a gradient of zeros would move them under Adam.
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[
                output
                for output, graded, scored in zip(
                    outputs, _graded(tape.fetched), ctx.score_devices, strict=True
                )
                if scored is None and not (graded and token is not None)
            ]
        )
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        fetched = ctx.tape.fetched
        if fetched is None:
            raise RuntimeError(SECOND_BACKWARD)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.tape.fetched = None
        arrays: list[Floats | None] = [None if each is None else each.numpy(force=True) for each in gradients]
        if ctx.zero is not None:
            wanted = [each if graded else None for each, graded in zip(arrays, _graded(fetched), strict=True)]
            ctx.tape.backward = Backward(fetched, wanted, ["grad"] * len(wanted))
        of_scores = [
            None
            if device is None or array is None
            else torch.from_numpy(score_gradient(fetched, position, array, "grad")).to(device)
            for position, (array, device) in enumerate(zip(arrays, ctx.score_devices, strict=True))
        ]
        return None, None, None if ctx.zero is None else ctx.zero.clone(), *of_scores
