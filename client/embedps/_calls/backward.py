"""From the gradients of a lookup's outputs to one summed gradient per distinct id."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embedps._calls.blocks import Blocks, aligned_floats
from embedps._calls.fetch import Fetched
from embedps._calls.gradient import SparseGradient, Term
from embedps._calls.inputs import as_rows, check_finite
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Floats
from embedps._wire.layout import split


class Backward:
    """`gradients` has an entry per feature of the lookup: None if that feature gets no gradient."""

    def __init__(self, fetched: Fetched, gradients: Sequence[Any], paths: Sequence[str]) -> None:
        self.fetched, routes = fetched, fetched.routes
        self._given = [
            (feature, _checked(fetched, position, gradient, path), path)
            for position, (feature, gradient, path) in enumerate(
                zip(fetched.features, gradients, paths, strict=True)
            )
            if gradient is not None and not feature.stop_gradient
        ]
        # Positions of the tables that get a gradient.
        self.tables = sorted({feature.table for feature, _, _ in self._given})
        if len(self._given) < len(fetched.features):
            routes = routes.only(routes.reached_by([feature.span for feature, _, _ in self._given]))
        self.routes = routes

    def check_inputs(self, everything: bool = False) -> None:
        """The sums show any NaN that reaches them; this finds those that padding or pooling would hide."""
        for feature, gradient, path in self._given:
            if everything or feature.input.offsets is not None or feature.input.padding is not None:
                check_finite(gradient, path)

    def summed(self) -> tuple[Floats, bool]:
        """Flat, in the order of the routes; and whether all of it is finite."""
        counts, widths = self.routes.counts, self.fetched.tables.widths
        sums = self._allocate(sum((counts @ widths).tolist()))
        return sums, self._add_to(Blocks([sums], counts, widths))

    def _allocate(self, values: int) -> Floats:
        sums = aligned_floats(values)
        if self._leaves_rows_out():
            sums.fill(0)
        return sums

    def _leaves_rows_out(self) -> bool:
        return any(feature.input.pooling == "max" for feature, _, _ in self._given)

    def _add_to(self, sums: Blocks) -> bool:
        if not self._leaves_rows_out():
            sums.count_as_zeros()
        where = self.routes.where
        return all([feature.backward(sums, where, gradient) for feature, gradient, _ in self._given])  # noqa: C419

    def sparse(self) -> dict[int, SparseGradient]:
        """By the table's position."""
        fetched, counts = self.fetched, self.routes.counts
        tables, rows = fetched.tables, counts.sum(axis=0).tolist()
        values = [
            self._allocate(count * spec._width).reshape(count, *spec.value_shape)
            for count, spec in zip(rows, tables.specs, strict=True)
        ]
        self._add_to(Blocks(values, counts, tables.widths, by_table=True))
        cells = split(self.routes.ids, counts.reshape(-1).tolist())
        result = {}
        for table in self.tables:
            ids = np.concatenate(cells[table :: len(tables.specs)])
            term = Term(ids, values[table], counts[:, table].copy(), fetched.fences[:, table].copy())
            result[table] = SparseGradient._of(tables.origins[table], [term])
        return result


def _checked(fetched: Fetched, position: int, gradient: Any, path: str) -> Floats:
    feature = fetched.features[position]
    spec = fetched.tables.specs[feature.table]
    return as_rows(gradient, feature.input.shape + spec.value_shape, path).reshape(-1, spec._width)


def score_gradient(fetched: Fetched, position: int, gradient: Any, path: str) -> Floats:
    feature = fetched.features[position]
    if feature.input.scores is None or fetched.rows is None:
        raise InvalidArgument(f"{path}: this lookup's ids have no scores")
    return feature.score_backward(
        fetched.rows, fetched.routes.where, _checked(fetched, position, gradient, path)
    )
