"""Recorded gradients as tensors that `GradScaler` and clipping can change."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embedps._calls.gradient import SparseGradient, Term
from embedps.torch._record import Entry


def leaf_for(gradient: Tensor) -> Tensor:
    # The rows themselves stay in the shards, so the leaf's own values take no memory.
    leaf = torch.zeros((), dtype=torch.float32, device="cpu").expand(gradient.shape).requires_grad_()
    leaf.grad = gradient
    return leaf


class Leaf:
    """One table's entries, summed per id as the `grad` of `tensor`.

    `by_rank` has every rank's terms, this one's at `rank`; the sum is divided by their number. All ranks
    then make the same change to it, and each writes back what falls to its own entries.
    """

    def __init__(self, entries: Sequence[Entry], by_rank: Sequence[Sequence[Term]], rank: int) -> None:
        self.entries, self.ranks = entries, len(by_rank)
        self._first = sum(len(terms) for terms in by_rank[:rank])
        self._sum = SparseGradient._of(None, [term for terms in by_rank for term in terms])
        self.tensor = None
        if self._sum._terms:
            self.tensor = leaf_for(torch.from_numpy(self._sum.values / np.float32(self.ranks)))
        for entry in entries:
            entry.exposed = True

    def write_back(self) -> None:
        if self.tensor is None:
            return
        if self.tensor.grad is None:
            for entry in self.entries:
                entry.term = None
            return
        changed = self._sum._with_values(self.tensor.grad.numpy(force=True) * np.float32(self.ranks))
        for entry, term in zip(self.entries, changed._terms[self._first :], strict=False):
            entry.term = term
