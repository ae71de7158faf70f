"""Several optimizers as one, for frameworks that take only one."""

import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from embedps._core.errors import InvalidArgument
from embedps.torch._optimizer import SparseOptimizer
from embedps.torch._optimizer_base import OptimizerBase, State


class CombinedOptimizer(OptimizerBase):
    """One optimizer whose groups are those of all of `optimizers`, in order.

    The modules' anchors move from the dense optimizers to the tables' groups. Clipping or unscaling them, by
    way of the groups or of `model.parameters()`, does that to the tables' gradients.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        super().__init__()
        _check(optimizers)
        self.optimizers = optimizers
        # Each group's optimizer and its position there. An added group comes last, as schedulers expect.
        self._places: list[tuple[int, int]] = []
        self._take_anchors()

    def _sparse(self) -> list[SparseOptimizer]:
        return [each for each in self.optimizers if isinstance(each, SparseOptimizer)]

    def _dense(self) -> list[Optimizer]:
        return [each for each in self.optimizers if not isinstance(each, SparseOptimizer)]

    def _take_anchors(self) -> None:
        anchors: set[Tensor] = set()
        for sparse in self._sparse():
            sparse._gradients.through_anchors = sparse._gradients.owns_anchors = True
            anchors.update(each for module in sparse._modules for each in (module.anchor, module._settle()))
        for dense in self._dense():
            for group in dense.param_groups:
                kept = [number for number, each in enumerate(group["params"]) if each not in anchors]
                if len(kept) < len(group["params"]):
                    _warn_of_own_settings(group, dense.defaults)
                for key in group.keys() & {"params", "param_names"}:
                    group[key] = [group[key][number] for number in kept]
            for anchor in anchors:
                dense.state.pop(anchor, None)

    def _in_order(self, by_optimizer: list[list[Any]]) -> list[Any]:
        """One item per group."""
        if len(self._places) != sum(map(len, by_optimizer)):
            places = [(owner, at) for owner, own in enumerate(by_optimizer) for at in range(len(own))]
            self._places[:] = [place for place in dict.fromkeys(self._places + places) if place in places]
        return [by_optimizer[owner][at] for owner, at in self._places]

    def _by_optimizer(self, groups: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        """Groups beyond the present ones are the first dense optimizer's."""
        if len(groups) < len(self.param_groups):
            raise InvalidArgument(
                f"CombinedOptimizer: expected {len(self._places)} groups, got {len(groups)}"
            )
        shares: list[list[dict[str, Any]]] = [[] for _ in self.optimizers]
        for number, group in enumerate(groups):
            known = number < len(self._places)
            shares[self._places[number][0] if known else self.optimizers.index(self._first_dense())].append(
                group
            )
        return shares

    def _first_dense(self) -> Optimizer:
        for dense in self._dense():
            return dense
        raise InvalidArgument("CombinedOptimizer: it has no dense optimizer to take another group")

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._in_order([each.param_groups for each in self.optimizers])

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for optimizer, share in zip(self.optimizers, self._by_optimizer(groups), strict=True):
            optimizer.param_groups = share

    @property
    def state(self) -> Mapping[Tensor, Any]:  # type: ignore[override]
        """By parameter. The mapping is read-only, and what it holds is the optimizers' own."""
        return MappingProxyType({key: value for each in self.optimizers for key, value in each.state.items()})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """To the first dense optimizer."""
        self._in_order([each.param_groups for each in self.optimizers])
        self._first_dense().add_param_group(param_group)
        self._take_anchors()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The tables come first, so a step that raises has moved no dense weight, and can be repeated."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for optimizer in (*self._sparse(), *self._dense()):
            optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def flush(self) -> None:
        """As `SparseOptimizer.flush`."""
        for sparse in self._sparse():
            sparse.flush()

    def _state(self) -> State:
        """As any optimizer's: parameters are numbered through all the groups."""
        states = [each.state_dict() for each in self.optimizers]
        saved = self._in_order([[(own["state"], group) for group in own["param_groups"]] for own in states])
        whole: State = {"state": {}, "param_groups": []}
        first = 0
        for (state, group), live in zip(saved, self.param_groups, strict=True):
            numbers = {key: first + at for at, key in enumerate(group["params"])}
            whole["state"] |= {number: state[key] for key, number in numbers.items() if key in state}
            whole["param_groups"].append({**group, "params": list(numbers.values())})
            first += len(live["params"])
        return whole

    def _load_state(self, state: State) -> None:
        for optimizer, groups in zip(self.optimizers, self._by_optimizer(state["param_groups"]), strict=True):
            own = {key: state["state"][key] for g in groups for key in g["params"] if key in state["state"]}
            optimizer.load_state_dict({"state": own, "param_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "optimizers": self.optimizers, "_places": self._places}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_anchors()

    def __repr__(self) -> str:
        return f"CombinedOptimizer({', '.join(type(each).__name__ for each in self.optimizers)})"


def _warn_of_own_settings(group: dict[str, Any], defaults: dict[str, Any]) -> None:
    own = {"lr": group.get("initial_lr", group.get("lr"))}
    if group.get("weight_decay"):
        own["weight_decay"] = group["weight_decay"]
    if own := {name: value for name, value in own.items() if value != defaults.get(name, value)}:
        warnings.warn(
            f"CombinedOptimizer: a group with an embedding has {own}, which does not reach its table; "
            "set the lr of the table's own group, or use table.alter(optimizer=...)",
            RuntimeWarning,
            stacklevel=4,
        )


def _check(optimizers: tuple[Any, ...]) -> None:
    if not optimizers or len(set(map(id, optimizers))) < len(optimizers):
        raise InvalidArgument("CombinedOptimizer: expected at least one optimizer, and each once")
    for each in optimizers:
        what = f"CombinedOptimizer: cannot take a {type(each).__name__}"
        if not isinstance(each, Optimizer) or isinstance(each, CombinedOptimizer):
            raise InvalidArgument(f"{what}: expected dense and sparse optimizers, as separate arguments")
        if isinstance(each, torch.optim.LBFGS):
            raise InvalidArgument(f"{what}: it evaluates the model several times in a step")
        # Frameworks look for these on the optimizer that they are given.
        for name in ("consolidate_state_dict", "train", "optimizer"):
            if hasattr(each, name):
                raise InvalidArgument(f"{what}: frameworks would not find its `{name}`")
