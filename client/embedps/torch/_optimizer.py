"""The optimizer that pushes what the modules recorded."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedps._checks import flag, real_number
from embedps._errors import InvalidArgument
from embedps._gradient import Share
from embedps.torch._base import TableModule
from embedps.torch._leaves import Leaf, probe_leaf
from embedps.torch._pushes import Pushes, check_finite
from embedps.torch._ranks import Ranks, ranks_of
from embedps.torch._record import Term

# Settings that belong to a table's own optimizer, and would do nothing in a group.
_FIXED = ("momentum", "betas", "eps", "weight_decay")


class SparseOptimizer(torch.optim.Optimizer):
    """Trains the tables of the embedps modules in `model`, each with the optimizer it was created with.

    There is one param group per table, in order of name. It has the name as "table", and an "lr" that
    starts as the table's and is sent with every push.

    Under `torch.distributed`, gradients are averaged over the ranks of `process_group` and applied once per
    id; all of them must then call `step` and `parameters` together. With `sync=False` each rank pushes its
    own, whole.
    """

    # `GradScaler` then calls `step` after an overflow too, which lets it drop the record.
    _step_supports_amp_scaling = True

    def __init__(
        self, model: nn.Module | Iterable[nn.Module], process_group: Any = None, sync: bool = True
    ) -> None:
        self._modules = _table_modules(model)
        self._process_group, self._sync = process_group, flag(sync, "SparseOptimizer: sync")
        if process_group is not None and not sync:
            raise InvalidArgument("SparseOptimizer: expected no process_group with sync=False")
        tables = dict.fromkeys(table for each in self._modules for table in each._features.tables.values())
        self._tables = sorted(tables, key=lambda table: table.name)
        self._leaves: list[Leaf] = []
        self._pushes = Pushes()
        groups = [{"params": [], "table": t.name, "lr": t.spec.optimizer.lr} for t in self._tables]
        super().__init__(groups, {})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Made on request, so that a plain step never merges gradients or copies them into tensors."""
        if len(self._groups) == len(self._tables):
            self._expose()
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self._groups) == len(self._tables):
            raise InvalidArgument("SparseOptimizer: its groups are its tables; make a new one to add a table")
        self._groups.append(param_group)

    def parameters(self) -> Iterator[Tensor]:
        """For clipping: one leaf per table with recorded gradients, its `grad` a row per distinct id.

        With several ranks in sync, that is the average over all of them, as DDP's dense gradients are.
        """
        ranks = self._ranks()
        if ranks is None:
            self._expose()
        elif any(ranks.gather(not self._is_exposed() or self._leaves[0].ranks == 1)):
            terms = self._take_back()
            by_rank = ranks.gather_shares([_shares(each) for each in terms])
            self._leaves = [
                Leaf(own, [each[i] for each in by_rank], ranks.rank) for i, own in enumerate(terms)
            ]
        return iter([leaf.tensor for leaf in self._leaves if leaf.tensor is not None and len(leaf.tensor)])

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push one summed gradient per table, and release the record.

        After `Unavailable`, calling it again finishes that push and applies nothing twice.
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
        return loss

    def _step(self, scale: Tensor | None, overflowed: bool) -> None:
        ranks, rates = self._ranks(), [_rate(group) for group in self._groups]
        if self._pushes.unfinished:
            self._pushes.finish(ranks)
        if overflowed:
            self.zero_grad()
            return
        shares = [_shares(terms) for terms in self._take_back()]
        divisor = np.float32((1 if scale is None else float(scale)) * (ranks.size if ranks else 1))
        if divisor != 1:
            shares = [[share._replace(values=share.values / divisor) for share in own] for own in shares]
        check_finite(self._tables, shares, ranks)
        self._pushes.add(self._tables, ranks.share_out(shares) if ranks else shares, rates)
        self.zero_grad()
        self._pushes.finish(ranks)

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the record. Rows without a gradient are not pushed, whatever `set_to_none` is."""
        for module in self._modules:
            module._release()
        self._forget_leaves()

    def state_dict(self) -> dict[str, Any]:
        """The groups' settings. The rows' optimizer state is in the tables and in their checkpoints."""
        return {"state": {}, "param_groups": [{**group, "params": []} for group in self._groups]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, own = (
            [group.get("table") for group in state_dict["param_groups"]],
            [t.name for t in self._tables],
        )
        if saved != own:
            raise InvalidArgument(f"SparseOptimizer: expected the state of tables {own}, got that of {saved}")
        self._groups = [{**group, "params": []} for group in state_dict["param_groups"]]

    def __getstate__(self) -> dict[str, Any]:
        kept = {
            name: getattr(self, name)
            for name in ("defaults", "state", "_modules", "_process_group", "_sync", "_tables")
        }
        return {**kept, "_groups": self.state_dict()["param_groups"], "_leaves": [], "_pushes": Pushes()}

    def _ranks(self) -> Ranks | None:
        return ranks_of(self._process_group, self._tables) if self._sync else None

    def _terms(self) -> list[list[Term]]:
        """For each table."""
        found: dict[Any, list[Term]] = {table: [] for table in self._tables}
        for module in self._modules:
            for table, terms in module._terms():
                found[table] += [term for term in terms if term.share is not None]
        return list(found.values())

    def _is_exposed(self) -> bool:
        return [leaf.terms for leaf in self._leaves] == self._terms()

    def _expose(self) -> None:
        """Bring the groups' leaves up to date, without a word to other ranks."""
        if not self._is_exposed():
            self._leaves = [Leaf(terms, [_shares(terms)], 0) for terms in self._take_back()]
        for group, leaf in zip(self._groups, self._leaves, strict=True):
            group["params"] = [] if leaf.tensor is None else [leaf.tensor]
        ranks = self._ranks()
        devices = {module.anchor.device for module in self._modules} - {torch.device("cpu")}
        # A scaler insists on something to check, also for a step that only finishes a push.
        if ranks or devices or self._pushes.unfinished:
            probe = probe_leaf(devices, lambda found: any(ranks.gather(found)) if ranks else found)
            self._groups[0]["params"].append(probe)

    def _take_back(self) -> list[list[Term]]:
        """The terms, with the changes that were made to the leaves."""
        for leaf in self._leaves:
            leaf.write_back()
        self._forget_leaves()
        return self._terms()

    def _forget_leaves(self) -> None:
        for term in (term for leaf in self._leaves for term in leaf.terms):
            term.exposed = False
        self._leaves = []
        for group in self._groups:
            group["params"] = []


def _table_modules(model: Any) -> list[TableModule]:
    roots = list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
    for root in roots:
        if not isinstance(root, nn.Module):
            raise InvalidArgument(f"SparseOptimizer: expected a model or modules, got {type(root).__name__}")
    found = [module for module in nn.ModuleList(roots).modules() if isinstance(module, TableModule)]
    if not found:
        raise InvalidArgument(
            "SparseOptimizer: expected a model with a module from embedps.torch, found none"
        )
    return found


def _shares(terms: list[Term]) -> list[Share]:
    return [term.share for term in terms if term.share is not None]


def _rate(group: dict[str, Any]) -> float:
    what = f"SparseOptimizer: table {group['table']!r}"
    for name in group.keys() & _FIXED:
        raise InvalidArgument(
            f"{what}: a group can change lr only, got {name}; use table.alter(optimizer=...)"
        )
    rate = group["lr"]
    return real_number(rate.item() if isinstance(rate, Tensor) else rate, f"{what}: lr", 0)
