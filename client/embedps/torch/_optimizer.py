"""The optimizer that pushes what the modules recorded."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedps._core.checks import flag, real_number, whole_number
from embedps._core.errors import InvalidArgument
from embedps._transport import late_pushes
from embedps.torch._backlog import Backlog
from embedps.torch._base import table_modules
from embedps.torch._gradients import Gradients, terms_of
from embedps.torch._optimizer_base import OptimizerBase, State
from embedps.torch._pushes import Pushes, check_finite

# Settings that belong to a table's own optimizer, and would do nothing in a group.
_FIXED = ("momentum", "betas", "eps", "weight_decay")


class SparseOptimizer(OptimizerBase):
    """Trains the tables of the embedps modules in `model`, each with the optimizer it was created with.

    There is one param group per table, in order of name. It has the name as "table", and an "lr" that
    starts as the table's and is sent with every push.

    Under `torch.distributed`, gradients are averaged over the ranks of `process_group` and applied once per
    id; all of them must then call `step` and `parameters` together. With `sync=False` each rank pushes its
    own, whole.

    With a `staleness` of k, `step` returns while the pushes of up to k steps are unconfirmed. They apply in
    order, and an error comes at a later step or at `flush`.
    """

    # `GradScaler` then calls `step` after an overflow too, which lets it drop the record.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        process_group: Any = None,
        sync: bool = True,
        staleness: int = 0,
    ) -> None:
        super().__init__()
        self._modules = table_modules(model, "SparseOptimizer")
        self._process_group, self._sync = process_group, flag(sync, "SparseOptimizer: sync")
        if process_group is not None and not sync:
            raise InvalidArgument("SparseOptimizer: expected no process_group with sync=False")
        self._staleness = whole_number(staleness, "SparseOptimizer: staleness", 0)
        self._begin()
        self._groups = [{"params": [], "table": t.name, "lr": t.spec.optimizer.lr} for t in self._tables]

    def _begin(self) -> None:
        converted = any(module._is_converted for module in self._modules)
        self._gradients = Gradients(self._modules, converted, self._process_group, self._sync)
        self._gradients.adopt_modules(self)
        self._tables, self.state = self._gradients.tables, defaultdict(dict)
        self._pushes = Backlog(self, self._tables, self._staleness) if self._staleness else Pushes()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Made on request, so that a plain step never merges gradients or copies them into tensors."""
        for group, params in zip(
            self._groups, self._gradients.parameters(self._pushes.unfinished), strict=True
        ):
            group["params"] = params
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._check_tables(groups)
        self._groups[:] = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InvalidArgument("SparseOptimizer: its groups are its tables; make a new one to add a table")

    def parameters(self) -> Iterator[Tensor]:
        """For clipping: one leaf per table with recorded gradients, its `grad` a row per distinct id.

        With several ranks in sync, that is the average over all of them, as DDP's dense gradients are.
        For a converted model, and within a `CombinedOptimizer`, they are the anchors instead.
        """
        if self._gradients.through_anchors:
            self._gradients.give_proxies()
            return itertools.chain(*self._gradients.anchors())
        return iter([leaf for leaf in self._gradients.leaves() if leaf is not None and len(leaf)])

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push one summed gradient per table, and release the record.

        After `Unavailable` or Ctrl-C, calling it again finishes that push and applies nothing twice.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._step(getattr(self, "grad_scale", None), bool(getattr(self, "found_inf", False)))
        except BaseException:
            # `GradScaler` removes these only after a step that returns, and would scale twice.
            for name in ("grad_scale", "found_inf"):
                self.__dict__.pop(name, None)
            raise
        self._warn_of_restores()
        return loss

    def _step(self, scale: Tensor | None, overflowed: bool) -> None:
        ranks, rates = self._gradients.ranks(), [_rate(group) for group in self._groups]
        self._gradients.adopt_modules()
        for module in self._modules:
            module._before_step()
        if self._pushes.unfinished:
            self._pushes.finish(ranks)
        if overflowed:
            self.zero_grad()
            return
        terms = [terms_of(entries) for entries in self._gradients.take_back()]
        divisor = np.float32((1 if scale is None else float(scale)) * (ranks.size if ranks else 1))
        if divisor != 1:
            terms = [[term._replace(values=term.values / divisor) for term in own] for own in terms]
        check_finite(self._tables, terms, ranks)
        try:
            self._pushes.add(self._tables, ranks.share_out(terms) if ranks else terms, rates, ranks)
            self.zero_grad()
        except BaseException:
            # After Ctrl-C, the gradients must be in the queue or in the record, and not in both.
            if self._pushes:
                self.zero_grad()
            raise
        self._pushes.finish(ranks)

    def _warn_of_restores(self) -> None:
        if names := sorted({name for module in self._modules for name in module._newly_restored()}):
            warnings.warn(
                f"the tables {names} were restored while this model was training, so their rows may no "
                "longer go with its dense weights; embedps.torch.load restores both",
                RuntimeWarning,
                stacklevel=1,
            )

    @torch.compiler.disable
    def flush(self) -> None:
        """Return once every step so far is applied, or raise the first error among them."""
        self._pushes.flush(self._gradients.ranks())

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the record. Rows without a gradient are not pushed, whatever `set_to_none` is."""
        self._gradients.release()
        for group in self._groups:
            group["params"] = []

    def _state(self) -> State:
        """The groups' settings. The rows' optimizer state is in the tables and in their checkpoints."""
        for cluster in {table._connection.cluster for table in self._tables}:
            late_pushes.confirm(cluster)
        anchors = [own if self._gradients.through_anchors else [] for own in self._gradients.anchors()]
        state: dict[int, State] = {}
        groups: list[State] = [dict(group) for group in self._groups]
        for group, own in zip(groups, anchors, strict=True):
            group["params"] = list(range(len(state), len(state) + len(own)))
            # Distributed checkpoints expect some state for each parameter.
            state |= {number: {"table": group["table"]} for number in group["params"]}
        return {"state": state, "param_groups": groups}

    def _load_state(self, state: State) -> None:
        self._check_tables(state["param_groups"])
        self._groups[:] = [{**group, "params": []} for group in state["param_groups"]]

    def _check_tables(self, groups: list[dict[str, Any]]) -> None:
        given, own = [group.get("table") for group in groups], [table.name for table in self._tables]
        if given != own:
            raise InvalidArgument(f"SparseOptimizer: expected the state of tables {own}, got that of {given}")

    def __getstate__(self) -> dict[str, Any]:
        kept = {
            name: getattr(self, name)
            for name in ("defaults", "_modules", "_process_group", "_sync", "_staleness")
        }
        return {**kept, "_groups": [{**group, "params": []} for group in self._state()["param_groups"]]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of 0.1.0 have no staleness.
        super().__setstate__({"_staleness": 0} | state)
        self._begin()


def _rate(group: dict[str, Any]) -> float:
    what = f"SparseOptimizer: table {group['table']!r}"
    for name in group.keys() & _FIXED:
        raise InvalidArgument(
            f"{what}: a group can change lr only, got {name}; use table.alter(optimizer=...)"
        )
    rate = group["lr"]
    return real_number(rate.item() if isinstance(rate, Tensor) else rate, f"{what}: lr", 0)
