"""What the modules share: their place in a model, their record, and their state.

A parent's `requires_grad_()` and `zero_grad()` reach nothing of its children but their parameters. So each
module has one, `anchor`: a single zero that no output depends on. Its `requires_grad` is the module's.

While gradients are recorded, a stand-in with a marked `grad` takes the anchor's place. A model's
`zero_grad()` lists parameters afresh, finds the stand-in and wipes the mark, which drops the record. A dense
optimizer holds the anchor itself, so its `zero_grad()` drops nothing, even before the sparse step.
"""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from embedps._api.features import Features
from embedps._api.table import Table
from embedps._calls.gradient import SparseGradient
from embedps._core.errors import InvalidArgument
from embedps._core.locking import under_lock
from embedps._transport import late_pushes, put_off
from embedps.torch._anchors import watch_for_other_terms
from embedps.torch._autograd import Recorder
from embedps.torch._gradients import Gradients
from embedps.torch._inputs import Input
from embedps.torch._record import Entry, Record
from embedps.torch._request import Prefetched, Request
from embedps.torch._state import check_state, state_of
from embedps.torch._tracing import refuse_tracing

# Too small to show in a norm. Negative, so that no clipping or rounding turns it into the +0.0 of `zero_()`.
_MARK = -1e-20
# A loop may step the tables less often than the dense weights, but not this much less.
_MOST_ITERATIONS_WITHOUT_STEP = 100
# One backward pass has a thread for each device, and a module may be called on several.
_OPENING_RECORDS = threading.RLock()


class _Recorded(NamedTuple):
    anchor: nn.Parameter
    # The anchor's when the stand-in took its place.
    requires_grad: bool
    # By incarnation.
    records: dict[int, Record]


@dataclass
class _Neglect:
    """Counts a loop's iterations until its first sparse step, or the warning that none comes."""

    is_settled: bool = False
    iterations: int = 0
    # The last backward pass, and the anchor's version in it, which a dense optimizer's step advances.
    task: int | None = None
    version: int = 0


class TableModule(nn.Module):
    _is_converted = False

    def __init__(self, features: Features) -> None:
        super().__init__()
        self._features = features
        self._recorded: _Recorded | None = None
        self._gradients: Gradients | None = None
        self._neglect = _Neglect()
        # By incarnation: how often the table had been restored at its first gradient since a load.
        self._restores: dict[int, int] = {}
        trainable = any(
            not feature.stop_gradient and features.tables[str(feature.table)].requires_grad
            for feature in features.features.values()
        )
        self.anchor = nn.Parameter(torch.zeros(1), requires_grad=trainable)

    def _tables(self) -> list[Table]:
        return list(self._features._tables.values())

    def _refuse_tracing(self, given: Any = None) -> None:
        refuse_tracing(self, self._parameters["anchor"], given)

    def _request(self, inputs: Sequence[Input]) -> Request:
        features = self._features
        batch = {name: each.ids for name, each in zip(features.features, inputs, strict=True)}
        return Request(features._connection, features._queries(batch), inputs)

    def _prefetch(self, request: Request) -> Prefetched:
        anchor = self._settle()
        request.start(admits(self.training) and anchor.requires_grad, anchor.device)
        return Prefetched(self, request)

    def _redeem(self, prefetched: Prefetched) -> Request:
        if prefetched._module is not self:
            raise InvalidArgument(f"{self!r}: got what another module prefetched: {prefetched._module!r}")
        return prefetched._request

    def _look_up(self, request: Request) -> Sequence[Tensor]:
        anchor = self._settle()
        return request.outputs(admits(self.training) and anchor.requires_grad, anchor, self._recorder(anchor))

    def _recorder(self, _anchor: Tensor) -> Recorder:
        return self._record

    def _record(self, gradients: Sequence[SparseGradient]) -> None:
        records = under_lock(_OPENING_RECORDS, self._open_records)
        for gradient in gradients:
            assert gradient._origin is not None
            key = gradient._origin.incarnation
            records[key].add(gradient._terms[0])
            self._restores.setdefault(key, self._features._connection.tables[key].restores)

    def _open_records(self) -> dict[int, Record]:
        anchor = self._settle()
        if self._gradients is None and self._is_converted:
            self._gradients = Gradients([self], through_anchors=True)
        if self._gradients is not None:
            self._gradients.note_backward()
        if self._is_converted and not self._neglect.is_settled and anchor.requires_grad:
            watch_for_other_terms(anchor, self)
        if not self._neglect.is_settled and self.training:
            self._notice_neglect(anchor)
        if self._recorded is None:
            self._stand_in({table._key: Record(table) for table in self._tables()}, anchor)
        assert self._recorded is not None
        return self._recorded.records

    def _notice_neglect(self, anchor: Tensor) -> None:
        neglect, task = self._neglect, torch._C._current_graph_task_id()
        if neglect.task == task:
            return
        neglect.iterations += neglect.task is not None and (
            anchor.grad is None or anchor._version != neglect.version
        )
        neglect.task, neglect.version = task, anchor._version
        has_optimizer = self._gradients is not None and self._gradients.optimizer() is not None
        if neglect.iterations > (_MOST_ITERATIONS_WITHOUT_STEP if has_optimizer else 0):
            neglect.is_settled = True
            warnings.warn(
                f"{self!r} gets gradients, but no SparseOptimizer steps it, so its table never trains; "
                "where only one optimizer is taken, give CombinedOptimizer(dense, SparseOptimizer(model))",
                RuntimeWarning,
                stacklevel=1,
            )

    def _before_step(self) -> None:
        self._neglect.is_settled = True
        # The push may be another thread's work.
        put_off.finish()

    def _newly_restored(self) -> list[str]:
        versions = self._features._connection.tables
        restored = [key for key, count in self._restores.items() if versions[key].restores != count]
        for key in restored:
            del self._restores[key]
        return [versions[key].spec.name for key in restored]

    def _stand_in(self, records: dict[int, Record], anchor: nn.Parameter) -> None:
        stand_in = nn.Parameter(anchor.detach(), anchor.requires_grad)
        # A copy from the host is complete on return, so any stream may read the mark.
        stand_in.grad = torch.full_like(anchor, _MARK, device="cpu").to(anchor.device)
        self._recorded = _Recorded(anchor, anchor.requires_grad, records)
        self._parameters["anchor"] = stand_in

    def _settle(self) -> nn.Parameter:
        """Carry out what was done to the stand-in, and return the anchor itself."""
        # Not `self.anchor`, which torch finds only after a failed search.
        listed: Any = self._parameters["anchor"]
        recorded = self._recorded
        if recorded is None:
            return listed
        if listed.requires_grad != recorded.requires_grad:
            recorded.anchor.requires_grad_(listed.requires_grad)
            self._recorded = recorded._replace(requires_grad=listed.requires_grad)
        cleared = recorded.anchor.grad is None and self._gradients and self._gradients.had_proxy(self)
        if (
            cleared
            or listed.grad is None
            or ((mark := listed.grad.item()) == 0 and math.copysign(1, mark) > 0)
        ):
            self._parameters["anchor"], self._recorded = recorded.anchor, None
            if self._gradients is not None:
                self._gradients.with_proxy.discard(self)
        return recorded.anchor

    def _entries(self) -> dict[Table, list[Entry]]:
        self._settle()
        records = {} if self._recorded is None else self._recorded.records
        return {record.table: record.entries for record in records.values()}

    def _merge_entries(self) -> None:
        for record in self._recorded.records.values() if self._recorded else ():
            record.merge()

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
        # `to_empty` leaves anything there.
        self.anchor.data.zero_()
        if self._recorded is not None:
            self._stand_in(self._recorded.records, self.anchor)
            if self._gradients is not None and self._gradients.through_anchors:
                self._gradients.give_proxies()
        return self

    def _replicate_for_data_parallel(self) -> Self:
        # Replicas would record gradients that no optimizer finds.
        raise InvalidArgument(f"{self!r}: nn.DataParallel is not supported; use DistributedDataParallel")

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares the tables and has recorded nothing."""
        late_pushes.confirm(self._features._connection.cluster)
        parameters = {**self._parameters, "anchor": self._settle()}
        return {**super().__getstate__(), "_parameters": parameters, "_recorded": None, "_gradients": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of 0.1.0 lack these.
        super().__setstate__({"_gradients": None, "_neglect": _Neglect(), "_restores": {}} | state)

    def get_extra_state(self) -> Tensor:
        """Which tables it has, as bytes."""
        late_pushes.confirm(self._features._connection.cluster)
        return state_of(self._features.tables)

    def set_extra_state(self, state: Any) -> None:
        """Rows are not in the state, so loading only checks that they go with it."""
        check_state(state, self._features.tables)
        self._restores.clear()


def admits(training: bool) -> bool:
    """Activation checkpoints repeat a lookup in backward. Only the first counts, even without a graph."""
    # An autograd function turns off both kinds of differentiation, and `no_grad` only one.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return training and (torch.is_grad_enabled() or in_function) and torch._C._current_graph_task_id() == -1


def table_modules(model: Any, what: str) -> list[TableModule]:
    """Those in a model, or in a list of modules."""
    roots = list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
    for root in roots:
        if not isinstance(root, nn.Module):
            raise InvalidArgument(f"{what}: expected a model or modules, got {type(root).__name__}")
    found = [module for module in nn.ModuleList(roots).modules() if isinstance(module, TableModule)]
    if not found:
        raise InvalidArgument(f"{what}: expected a model with a module from embedps.torch, found none")
    return found
