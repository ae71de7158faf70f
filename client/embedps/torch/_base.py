"""What the modules share: their place in a model, their record, and their state.

A parent's `requires_grad_()` and `zero_grad()` reach nothing of its children but their parameters. So each
module has one, `anchor`: a single zero that no output depends on. Its `requires_grad` is the module's.

While gradients are recorded, a stand-in with a marked `grad` takes the anchor's place. A model's
`zero_grad()` lists parameters afresh, finds the stand-in and wipes the mark, which drops the record. A dense
optimizer holds the anchor itself, so its `zero_grad()` drops nothing, even before the sparse step.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from embedps._errors import InvalidArgument
from embedps._features import Features
from embedps._gradient import SparseGradient
from embedps._spec import TableSpec, rule_fields
from embedps._table import Table
from embedps.torch._autograd import attach
from embedps.torch._inputs import Input
from embedps.torch._record import Record, Term
from embedps.torch._request import Prefetched, Request

# Too small to show in a norm. Negative, so that no clipping or rounding turns it into the +0.0 of `zero_()`.
_MARK = -1e-20


class _Recorded(NamedTuple):
    anchor: nn.Parameter
    # The anchor's when the stand-in took its place.
    requires_grad: bool
    # By incarnation.
    records: dict[int, Record]


class TableModule(nn.Module):
    def __init__(self, features: Features) -> None:
        super().__init__()
        self._features = features
        self._recorded: _Recorded | None = None
        trainable = any(
            not feature.stop_gradient and features.tables[str(feature.table)].requires_grad
            for feature in features.features.values()
        )
        self.anchor = nn.Parameter(torch.zeros(1), requires_grad=trainable)

    def _request(self, inputs: Sequence[Input]) -> Request:
        features = self._features
        batch = {name: each.ids for name, each in zip(features.features, inputs, strict=True)}
        return Request(features._connection, features._wanted(batch), inputs)

    def _prefetch(self, request: Request) -> Prefetched:
        request.start(self._admits(self._settle()))
        return Prefetched(self, request)

    def _redeem(self, prefetched: Prefetched) -> Request:
        if prefetched._module is not self:
            raise InvalidArgument(f"{self!r}: got what another module prefetched: {prefetched._module!r}")
        return prefetched._request

    def _look_up(self, request: Request) -> Sequence[Tensor]:
        anchor = self._settle()
        fetched = request.result(self._admits(anchor))
        devices = [device or anchor.device for device in request.devices]
        return attach(fetched, devices, request.scores, anchor, self._record)

    def _admits(self, anchor: Tensor) -> bool:
        return self.training and anchor.requires_grad and torch.is_grad_enabled()

    def _record(self, gradients: Sequence[SparseGradient]) -> None:
        anchor = self._settle()
        if self._recorded is None:
            self._stand_in({table._key: Record(table) for table in self._features.tables.values()}, anchor)
        for gradient in gradients:
            assert self._recorded is not None
            assert gradient._origin is not None
            self._recorded.records[gradient._origin.incarnation].add(gradient._shares[0])

    def _stand_in(self, records: dict[int, Record], anchor: nn.Parameter) -> None:
        stand_in = nn.Parameter(anchor.detach(), anchor.requires_grad)
        stand_in.grad = torch.full_like(anchor, _MARK)
        self._recorded = _Recorded(anchor, anchor.requires_grad, records)
        self._parameters["anchor"] = stand_in

    def _settle(self) -> nn.Parameter:
        """Carry out what was done to the stand-in, and return the anchor itself."""
        listed, recorded = self.anchor, self._recorded
        if recorded is None:
            return listed
        if listed.requires_grad != recorded.requires_grad:
            recorded.anchor.requires_grad_(listed.requires_grad)
            self._recorded = recorded._replace(requires_grad=listed.requires_grad)
        if listed.grad is None or ((mark := listed.grad.item()) == 0 and math.copysign(1, mark) > 0):
            self._parameters["anchor"], self._recorded = recorded.anchor, None
        return recorded.anchor

    def _terms(self) -> Iterator[tuple[Table, list[Term]]]:
        self._settle()
        if self._recorded is not None:
            for table in self._features.tables.values():
                yield table, self._recorded.records[table._key].terms

    def _release(self) -> None:
        if self._recorded is not None:
            self.anchor.grad = None
            self._settle()

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        # DistributedDataParallel asks each module in this way, and must hook the anchor itself.
        for name, parameter in super().named_parameters(prefix, recurse, remove_duplicate):
            yield name, self._settle() if not recurse and parameter is self.anchor else parameter

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._parameters["anchor"] = self._settle()
        super()._apply(fn, recurse)
        if self._recorded is not None:
            self._stand_in(self._recorded.records, self.anchor)
        return self

    def _replicate_for_data_parallel(self) -> Self:
        # Replicas would record gradients that no optimizer finds.
        raise InvalidArgument(f"{self!r}: nn.DataParallel is not supported; use DistributedDataParallel")

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares the tables and has recorded nothing."""
        parameters = {**self._parameters, "anchor": self._settle()}
        return {**super().__getstate__(), "_parameters": parameters, "_recorded": None}

    def get_extra_state(self) -> dict[str, dict[str, Any]]:
        """Each table's spec, by name, as plain values."""
        return {name: _plain(table.spec) for name, table in self._features.tables.items()}

    def set_extra_state(self, state: dict[str, dict[str, Any]]) -> None:
        """Rows are not in the state, so loading only checks that it was saved with the same tables."""
        saved = {name: tuple(spec["value_shape"]) for name, spec in state.items()}
        own = {name: table.value_shape for name, table in self._features.tables.items()}
        if saved != own:
            raise InvalidArgument(
                f"load_state_dict: expected the state of a module with these tables and row shapes: {own}, "
                f"got {saved}; to load the rest, leave out its '_extra_state' and pass strict=False"
            )


def _plain(spec: TableSpec) -> dict[str, Any]:
    rules = {"optimizer": rule_fields(spec.optimizer), "initializer": rule_fields(spec.initializer)}
    return dataclasses.asdict(spec) | rules
