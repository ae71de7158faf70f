"""What some modules have recorded, in the forms in which torch's tools look for gradients."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from embedps._api.table import Table
from embedps._calls.gradient import Term
from embedps.torch._leaves import Leaf, leaf_for
from embedps.torch._proxy import GradientProxy
from embedps.torch._ranks import Ranks, ranks_of
from embedps.torch._record import Entry


class Recording(Protocol):
    """What is needed of a `TableModule`."""

    anchor: nn.Parameter
    _gradients: Any

    def _tables(self) -> list[Table]: ...
    def _settle(self) -> nn.Parameter: ...
    def _entries(self) -> dict[Table, list[Entry]]: ...
    def _merge_entries(self) -> None: ...
    def _release(self) -> None: ...


class Gradients:
    """An optimizer keeps here all that changes, since Lightning runs its methods on a wrapper object.

    With `through_anchors`, each anchor is its tables' parameter, and its `grad` a proxy for theirs.
    """

    def __init__(
        self,
        modules: Sequence[Recording],
        through_anchors: bool,
        process_group: Any = None,
        sync: bool = False,
    ) -> None:
        self.modules, self.through_anchors = modules, through_anchors
        self._process_group, self._sync = process_group, sync
        tables = dict.fromkeys(table for module in modules for table in module._tables())
        self.tables = sorted(tables, key=lambda table: table.name)
        position = {table: number for number, table in enumerate(self.tables)}
        self._positions = [[position[table] for table in module._tables()] for module in modules]
        self.optimizer: Callable[[], object] = lambda: None
        # Whether no dense optimizer has the anchors, whose `zero_grad` could come before the sparse step.
        self.owns_anchors = False
        self.with_proxy: set[Recording] = set()
        self._leaves: list[Leaf] = []
        self._task: int | None = None
        # By table, and None for the scaler's. Frameworks expect the same parameters each time that they look.
        self._proxy_leaves: dict[int | None, Tensor] = {}

    def adopt_modules(self, optimizer: object | None = None) -> None:
        """Changes that were made by way of another optimizer are kept."""
        if optimizer is not None:
            self.optimizer = weakref.ref(optimizer)
        for module in self.modules:
            if module._gradients is not self:
                if module._gradients is not None:
                    module._gradients.take_back()
                module._gradients = self

    def had_proxy(self, module: Recording) -> bool:
        """Whether an empty `grad` of its anchor says that the user has dropped its record."""
        return self.owns_anchors and module in self.with_proxy

    def ranks(self) -> Ranks | None:
        if not self._sync:
            return None
        return ranks_of(self._process_group, self.tables, self.modules[0].anchor.device)

    def entries(self) -> list[list[Entry]]:
        """For each table."""
        found: dict[Table, list[Entry]] = {table: [] for table in self.tables}
        for module in self.modules:
            for table, entries in module._entries().items():
                found[table] += [entry for entry in entries if entry.term is not None]
        return list(found.values())

    def _is_exposed(self) -> bool:
        return [leaf.entries for leaf in self._leaves] == self.entries()

    def own_leaves(self) -> list[Tensor | None]:
        """For each table, without a word to other ranks."""
        if not self._is_exposed():
            self.take_back()
            # Or a loop that reads the groups after each pass would keep every pass's entry exposed.
            for module in self.modules:
                module._merge_entries()
            self._leaves = [Leaf(entries, [terms_of(entries)], 0) for entries in self.entries()]
        return [leaf.tensor for leaf in self._leaves]

    def leaves(self) -> list[Tensor | None]:
        """For each table, averaged over the ranks: a collective."""
        if (ranks := self.ranks()) is None:
            return self.own_leaves()
        if any(ranks.gather(not self._is_exposed() or self._leaves[0].ranks == 1)):
            entries = self.take_back()
            by_rank = ranks.gather_terms([terms_of(each) for each in entries])
            self._leaves = [
                Leaf(own, [each[i] for each in by_rank], ranks.rank) for i, own in enumerate(entries)
            ]
        return [leaf.tensor for leaf in self._leaves]

    def _of(self, positions: Sequence[int]) -> list[Tensor]:
        leaves = self.leaves()
        return _grads([leaves[position] for position in positions])

    def take_back(self) -> list[list[Entry]]:
        """The entries, with the changes that were made to the leaves."""
        for leaf in self._leaves:
            leaf.write_back()
        self._forget_leaves()
        return self.entries()

    def _forget_leaves(self) -> None:
        for entry in (entry for leaf in self._leaves for entry in leaf.entries):
            entry.exposed = False
        self._leaves = []

    def release(self) -> None:
        for module in self.modules:
            module._release()
            if self.through_anchors:
                module.anchor.grad = None
        self._forget_leaves()

    def anchors(self) -> list[list[Tensor]]:
        """For each table, those of the modules whose first it is."""
        found: list[list[Tensor]] = [[] for _ in self.tables]
        for module, positions in zip(self.modules, self._positions, strict=True):
            found[positions[0]].append(module._settle())
        return found

    def parameters(self, unfinished: bool) -> list[list[Tensor]]:
        """For each table's group. `unfinished` says that a step has a push to finish."""
        ranks, indirect = self.ranks(), True
        if self.through_anchors:
            found = self.anchors()
            probed = any(anchor.grad is not None for each in found for anchor in each) or any(self.entries())
        elif ranks is not None:
            found, probed = [[self._proxy_leaf(i)] for i in range(len(self.tables))], True
        else:
            found, indirect = [[] if leaf is None else [leaf] for leaf in self.own_leaves()], False
            probed = _accelerator_in_use()
        # A scaler insists on something to check, also for a step that only finishes a push.
        if probed or unfinished:
            found[-1].append(probe := self._proxy_leaf(None))
            probe.grad.check = partial(self._check, ranks, indirect)  # type: ignore[union-attr]
        return found

    def _proxy_leaf(self, position: int | None) -> Tensor:
        number = torch.zeros(1, dtype=torch.float32, device="cpu")
        leaf = self._proxy_leaves.setdefault(position, leaf_for(number))
        leaf.grad = GradientProxy.of(number, list if position is None else partial(self._of, [position]))
        return leaf

    def _check(
        self, ranks: Ranks | None, indirect: bool, unscale: Callable[[list[Tensor]], Any], found_inf: Tensor
    ) -> None:
        # A scaler on an accelerator copies its factor to the host without waiting for it.
        if _accelerator_in_use():
            for device in {None, *(module.anchor.device for module in self.modules)} - {torch.device("cpu")}:
                torch.accelerator.synchronize(device)
        unscale(_grads(self.own_leaves()) if indirect else [])
        if ranks is not None:
            # So that their scales stay equal.
            found_inf.fill_(float(any(ranks.gather(bool(found_inf)))))

    def note_backward(self) -> None:
        """Called in a backward pass. The anchors get their proxies at its end, after DDP has set `grad`."""
        if self.through_anchors and self._task != (task := torch._C._current_graph_task_id()):
            self._task, at_end = task, torch.autograd.Variable._execution_engine.queue_callback
            at_end(lambda: at_end(self.give_proxies))

    def give_proxies(self) -> None:
        """Each table is behind one anchor: if possible, that of a module which has a gradient for it."""
        recorded, taken = [bool(module._entries()) for module in self.modules], set[int]()
        for number in sorted(range(len(self.modules)), key=lambda number: not recorded[number]):
            module, anchor = self.modules[number], self.modules[number]._settle()
            if anchor.requires_grad or recorded[number]:
                source = partial(self._of, [each for each in self._positions[number] if each not in taken])
                taken.update(self._positions[number])
                for parameter in {anchor, module.anchor}:
                    grad = torch.zeros_like(anchor) if parameter.grad is None else parameter.grad
                    if isinstance(grad, GradientProxy):
                        grad.source = source
                    else:
                        parameter.grad = GradientProxy.of(grad, source)
                if recorded[number]:
                    self.with_proxy.add(module)


def terms_of(entries: list[Entry]) -> list[Term]:
    return [entry.term for entry in entries if entry.term is not None]


def _grads(leaves: Sequence[Tensor | None]) -> list[Tensor]:
    return [leaf.grad for leaf in leaves if leaf is not None and leaf.grad is not None]


def _accelerator_in_use() -> bool:
    if not torch.accelerator.is_available():
        return False
    backend = torch.get_device_module(torch.accelerator.current_accelerator())
    return not hasattr(backend, "is_initialized") or backend.is_initialized()
