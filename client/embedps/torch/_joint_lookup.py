"""The calls of a model's converted modules, as one lookup that is made when an output is first needed.

    anchors ──▶ _Joint ──▶ an _Output per call ──▶ a placeholder

The lookup has a graph of its own, as any module's. `_Joint` runs its backward pass with what the outputs got.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embedps._calls.fetch import FeatureQuery
from embedps._calls.gradient import SparseGradient
from embedps._transport import put_off
from embedps.torch._anchors import accumulates, from_lookup
from embedps.torch._autograd import SECOND_BACKWARD
from embedps.torch._base import TableModule, admits
from embedps.torch._inputs import Input
from embedps.torch._placeholder import Cell, Form, Placeholder
from embedps.torch._request import Request
from embedps.torch._streams import current_stream, finished_on

# A lookup is made at once when it has this many calls and deferred operations, or this many ids and values.
_MOST_CELLS, _MOST_NUMBERS = 4096, 1 << 25


class _Mode(NamedTuple):
    """What the calls of one lookup have in common."""

    admits: bool
    graded: bool
    device: torch.device
    stream: Any


class JointLookups:
    """The modules of one `convert`, and each thread's lookup that has yet to be made."""

    def __init__(self) -> None:
        self.modules: list[TableModule] = []
        self._open: dict[int, _Lookup] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"modules": self.modules, "_open": {}}

    def add(self, module: TableModule, training: bool, query: FeatureQuery, device: torch.device) -> Tensor:
        """`module` has the anchor and takes the gradient."""
        anchor, thread = module._settle(), threading.get_ident()
        mode = _Mode(admits(training), torch.is_grad_enabled(), device, current_stream(device))
        lookup = self._open.get(thread)
        if lookup is None or not lookup.takes(mode, anchor, query):
            self.finish()
            lookup = self._open[thread] = _Lookup(mode, [each._settle() for each in self.modules])
            put_off.add(self)
        return lookup.add(module, anchor, query)

    def finish(self) -> None:
        if (lookup := self._open.pop(threading.get_ident(), None)) is not None and not lookup.was_tried:
            lookup.resolve()


class _Tape:
    """What backward needs. Users keep old losses, so it leaves nothing large here."""

    def __init__(self) -> None:
        self.resolve: Callable[[], None] | None = None
        self.outputs: Sequence[Tensor] | None = None
        self.gradients: dict[int, Tensor] = {}
        self.recorded: list[SparseGradient] = []
        self.modules: dict[int, TableModule] = {}


class _Lookup:
    def __init__(self, mode: _Mode, anchors: list[Tensor]) -> None:
        self._mode, self._anchors = mode, dict.fromkeys(each for each in anchors if each.requires_grad)
        self._queries: list[FeatureQuery] = []
        self._results: list[tuple[Cell, torch.dtype]] = []
        self._later: list[tuple[Cell, Callable[[], Tensor]]] = []
        self._numbers, self._lock, self.was_tried = 0, threading.RLock(), False
        self._tape: Any = _Tape()
        self._tape.resolve = self.resolve
        self._token = _Joint.apply(self._tape, mode.device, *self._anchors)

    def takes(self, mode: _Mode, anchor: Tensor, query: FeatureQuery) -> bool:
        numbers = self._numbers + len(query.input.ids)
        has_room = len(self._results) + len(self._later) < _MOST_CELLS and numbers < _MOST_NUMBERS
        is_known = anchor in self._anchors or not anchor.requires_grad
        return not self.was_tried and mode == self._mode and has_room and is_known

    def add(self, module: TableModule, anchor: Tensor, query: FeatureQuery) -> Tensor:
        (table,), cell = module._tables(), Cell(self)
        self._tape.modules[table._key] = module
        self._numbers += len(query.input.ids) * (1 + table.spec._width)
        # The caller may reuse its ids before the lookup is made.
        query.input.ids = query.input.ids.copy()
        self._queries.append(FeatureQuery(table._key, query.input, not anchor.requires_grad))
        self._results.append((cell, anchor.dtype))
        made = cell, Form(query.input.shape + table.value_shape, None, anchor.dtype), self._mode.device
        if self._mode.graded and anchor.requires_grad and table.spec.trainable:
            return _Output.apply(self._tape, len(self._queries) - 1, made, self._token)
        return Placeholder(*made)

    def later(self, cell: Cell, compute: Callable[[], Tensor]) -> None:
        if current_stream(self._mode.device) == self._mode.stream:
            self._later.append((cell, compute))
        else:
            cell.fill(compute())

    def resolve(self) -> None:
        """After an error, the next use of an output tries again."""
        with self._lock:
            if self._tape is None:
                return
            self.was_tried = True
            # The first use may be anywhere: below autograd, under autocast, or in an activation checkpoint.
            with (
                finished_on(self._mode.stream),
                torch.inference_mode(False),
                torch.set_grad_enabled(self._mode.graded),
                torch.autocast(self._mode.device.type, enabled=False),
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            ):
                if self._tape.outputs is None:
                    self._tape.outputs = self._look_up()
                with torch.no_grad():
                    for (cell, _), output in zip(self._results, self._tape.outputs, strict=True):
                        cell.fill(output.detach())
                    for cell, compute in self._later:
                        cell.fill(compute())
            self._tape.resolve = None
            self._tape, self._token, self._queries, self._results, self._later = None, None, [], [], []

    def _look_up(self) -> list[Tensor]:
        connection, device = next(iter(self._tape.modules.values()))._features._connection, self._mode.device
        request = Request(connection, self._queries, [Input(None, device)] * len(self._queries))
        anchor = torch.zeros(1, device="cpu", requires_grad=bool(self._anchors))
        outputs = request.outputs(self._mode.admits, anchor, self._tape.recorded.extend)
        return [output.to(dtype) for output, (_, dtype) in zip(outputs, self._results, strict=True)]


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, device: torch.device, *anchors: Tensor) -> Tensor:
        ctx.tape, ctx.anchors = tape, anchors
        # So that backward runs on the stream of the outputs, whose gradients autograd does not see arrive.
        return torch.zeros((), device=device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        tape: _Tape = ctx.tape
        if tape.resolve is not None:
            tape.resolve()
        outputs, gradients, tape.gradients = tape.outputs, tape.gradients, {}
        if outputs is None:
            raise RuntimeError(SECOND_BACKWARD)
        keep = torch._C._autograd._get_current_graph_task_keep_graph()
        tape.outputs = outputs if keep else None
        if used := [number for number in gradients if outputs[number].requires_grad]:
            torch.autograd.backward([outputs[i] for i in used], [gradients[i] for i in used], keep)
        nodes = {id(anchor): node for anchor, (node, _) in zip(ctx.anchors, ctx.next_functions, strict=True)}
        while tape.recorded:
            gradient = tape.recorded.pop()
            assert gradient._origin is not None
            module = tape.modules[gradient._origin.incarnation]
            if (node := nodes.get(id(module._settle()))) is None or accumulates(node):
                module._record([gradient])
        # DistributedDataParallel waits for a gradient of every parameter.
        return None, None, *map(from_lookup, ctx.anchors)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, number: int, made: tuple[Any, ...], _token: Tensor) -> Tensor:
        ctx.tape, ctx.number = tape, number
        ctx.set_materialize_grads(False)
        return Placeholder(*made)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            ctx.tape.gradients[ctx.number] = gradient.detach()
        return None, None, None, None
