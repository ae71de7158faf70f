"""Gradients by id, for accumulating before a push."""

import numbers
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from embedps._calls.blocks import Blocks
from embedps._calls.inputs import as_rows
from embedps._calls.table_set import Origin
from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_ids
from embedps._core.jit import Floats, Ints
from embedps._core.old_names import set_renamed_state


class Term(NamedTuple):
    """What one lookup adds to a gradient: distinct ids and their rows."""

    ids: Ints
    values: Floats
    # Per shard: how many of the ids, in turn, are its, and their fence. None if no lookup was made.
    counts: Ints | None = None
    fences: Ints | None = None


class SparseGradient:
    """One gradient row per distinct id, from `lookup.gradient(grads)` or from any ids and rows.

    Gradients add, subtract and scale. A sum remembers its terms, so that each keeps the fence of its own
    lookup, and takes as much memory as they do.
    """

    # NumPy scalars then leave `scale * gradient` to us.
    __array_ufunc__ = None
    __setstate__ = set_renamed_state

    def __init__(self, ids: Any, values: Any) -> None:
        ids, shape = as_ids(ids), tuple(np.shape(values))
        if len(shape) <= ids.ndim:
            raise InvalidArgument(f"values: expected a row for each of {ids.shape} ids, got shape {shape}")
        rows = as_rows(values, ids.shape + shape[ids.ndim :], "values").reshape(ids.size, *shape[ids.ndim :])
        self._origin: Origin | None = None
        self._terms = [_merge([Term(ids.reshape(-1), rows)])[0]]

    @classmethod
    def _of(cls, origin: Origin | None, terms: list[Term]) -> "SparseGradient":
        gradient = cls.__new__(cls)
        gradient._origin, gradient._terms = origin, terms
        return gradient

    @cached_property
    def _merged(self) -> tuple[Term, list[Ints]]:
        return _merge(self._terms)

    @property
    def ids(self) -> Ints:
        """Shape (n,), distinct, in no promised order. Read-only."""
        ids = (self._terms[0] if len(self._terms) == 1 else self._merged[0]).ids.view()
        ids.flags.writeable = False
        return ids

    @property
    def values(self) -> Floats:
        """Shape (n, *value_shape). Read-only for a sum, whose terms are what is pushed."""
        if len(self._terms) == 1:
            return self._terms[0].values
        values = self._merged[0].values
        values.flags.writeable = False
        return values

    def _with_values(self, values: Floats) -> "SparseGradient":
        """This gradient with `values` in place of its own. Each term changes in proportion."""
        if len(self._terms) == 1:
            return self._of(self._origin, [self._terms[0]._replace(values=values)])
        total, places = self._merged
        with np.errstate(all="ignore"):
            ratio = values / total.values
        # Where the terms cancel there is no proportion: the last of them takes it all.
        rest = np.where(np.isfinite(ratio), np.float32(0), values)
        ratio[~np.isfinite(ratio)] = 0
        terms = []
        for term, place in zip(reversed(self._terms), reversed(places), strict=True):
            terms.append(term._replace(values=term.values * ratio[place] + rest[place]))
            rest[place] = 0
        return self._of(self._origin, terms[::-1])

    def __add__(self, other: Any) -> "SparseGradient":
        # `sum` starts from 0.
        if isinstance(other, int) and other == 0:
            return self
        if not isinstance(other, SparseGradient):
            return NotImplemented
        if self._origin and other._origin and self._origin != other._origin:
            raise InvalidArgument(
                f"cannot add gradients of different tables: {self._origin.name!r} and {other._origin.name!r}"
            )
        mine, theirs = self._terms[0].values.shape[1:], other._terms[0].values.shape[1:]
        if mine != theirs:
            raise InvalidArgument(f"cannot add gradients with rows of shape {mine} and {theirs}")
        return self._of(self._origin or other._origin, self._terms + other._terms)

    __radd__ = __add__

    def __mul__(self, scale: Any) -> "SparseGradient":
        if not isinstance(scale, numbers.Real):
            return NotImplemented
        factor = np.float32(float(scale))
        return self._of(self._origin, [term._replace(values=term.values * factor) for term in self._terms])

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "SparseGradient":
        return self * (1 / float(divisor)) if isinstance(divisor, numbers.Real) else NotImplemented

    def __neg__(self) -> "SparseGradient":
        return self * -1

    def __sub__(self, other: Any) -> "SparseGradient":
        return self + -other if isinstance(other, SparseGradient) else NotImplemented

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"SparseGradient({len(self)} ids, rows of shape {self.values.shape[1:]})"


def _merge(terms: Sequence[Term]) -> tuple[Term, list[Ints]]:
    """The sum by id, and where each term's ids are in it."""
    ids, where = np.unique(np.concatenate([term.ids for term in terms]), return_inverse=True)
    places = np.split(where, np.cumsum([len(term.ids) for term in terms])[:-1])
    values = np.zeros((len(ids), *terms[0].values.shape[1:]), np.float32)
    width = int(np.prod(values.shape[1:]))
    sums = Blocks([values], np.array([[len(ids)]]), np.array([width]))
    for term, place in zip(terms, places, strict=True):
        sums.add(place.astype(np.int32), term.values.reshape(len(place), width))
    return Term(ids, values), places
