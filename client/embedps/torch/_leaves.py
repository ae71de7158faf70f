"""Recorded gradients as tensors that `GradScaler` and clipping can change."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedps._gradient import Share, SparseGradient
from embedps.torch._record import Term


def _leaf_for(gradient: Tensor) -> Tensor:
    # The rows themselves stay in the shards, so the leaf's own values take no memory.
    leaf = torch.zeros((), dtype=torch.float32, device="cpu").expand(gradient.shape).requires_grad_()
    leaf.grad = gradient
    return leaf


class Leaf:
    """One table's terms, summed per id as the `grad` of `tensor`.

    `by_rank` has every rank's shares, this one's at `rank`; the sum is divided by their number. All ranks
    then make the same change to it, and each writes back what falls to its own terms.
    """

    def __init__(self, terms: Sequence[Term], by_rank: Sequence[Sequence[Share]], rank: int) -> None:
        self.terms, self.ranks = terms, len(by_rank)
        self._first = sum(len(shares) for shares in by_rank[:rank])
        self._sum = SparseGradient._of(None, [share for shares in by_rank for share in shares])
        self.tensor = None
        if self._sum._shares:
            self.tensor = _leaf_for(torch.from_numpy(self._sum.values / np.float32(self.ranks)))
        for term in terms:
            term.exposed = True

    def write_back(self) -> None:
        if self.tensor is None:
            return
        if self.tensor.grad is None:
            for term in self.terms:
                term.share = None
            return
        changed = self._sum._with_values(self.tensor.grad.numpy(force=True) * np.float32(self.ranks))
        for term, share in zip(self.terms, changed._shares[self._first :], strict=False):
            term.share = share


class _Probe(Tensor):
    """A gradient that takes part in `GradScaler`'s check, which is one call on all the CPU's gradients."""

    check: Callable[[Callable[[], Any], Tensor], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is not torch._amp_foreach_non_finite_check_and_unscale_:
                return func(*args, **(kwargs or {}))
            probe = next(each for each in args[0] if isinstance(each, cls))
            return probe.check(lambda: func(*args), args[1])


def probe_leaf(devices: set[torch.device], anyone: Callable[[bool], bool]) -> Tensor:
    """A leaf through which the scaler learns of an overflow on any rank, so that their scales stay equal."""

    def check(unscale: Callable[[], Any], found_inf: Tensor) -> None:
        # A scaler on an accelerator copies its factor to the host without waiting for it.
        for device in devices:
            torch.accelerator.synchronize(device)
        unscale()
        found_inf.fill_(float(anyone(bool(found_inf))))

    probe = torch.zeros(1, dtype=torch.float32, device="cpu").as_subclass(_Probe)
    probe.check = check
    return _leaf_for(probe)
