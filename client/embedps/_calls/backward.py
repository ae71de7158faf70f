"""From the gradients of a lookup's outputs to one summed gradient per distinct id."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embedps._batch.blocks import Blocks
from embedps._batch.inputs import as_rows, check_finite
from embedps._calls.lookup import Fetched
from embedps._errors import InvalidArgument
from embedps._gradient import Share, SparseGradient
from embedps._jit import Floats
from embedps._wire.layout import split


class Backward:
    """`gradients` has an entry per feature of the lookup: None if that feature gets no gradient."""

    def __init__(self, fetched: Fetched, gradients: Sequence[Any], paths: Sequence[str]) -> None:
        self.fetched, routes = fetched, fetched.routes
        self._given = [
            (use, _checked(fetched, position, gradient, path), path)
            for position, (use, gradient, path) in enumerate(zip(fetched.uses, gradients, paths, strict=True))
            if gradient is not None and not use.stop_gradient
        ]
        # Positions of the tables that get a gradient.
        self.tables = sorted({use.table for use, _, _ in self._given})
        if len(self._given) < len(fetched.uses):
            # Padding marks the spare last entry.
            reached = np.zeros(len(routes.ids) + 1, np.bool_)
            for use, _, _ in self._given:
                reached[routes.where[use.span]] = True
            routes = routes.only(reached[:-1])
        self.routes = routes

    def check_inputs(self, everything: bool = False) -> None:
        """The sums show any NaN that reaches them; this finds those that padding or pooling would hide."""
        for use, gradient, path in self._given:
            if everything or use.input.offsets is not None or use.input.padding is not None:
                check_finite(gradient, path)

    def sum_into(self, blocks: Sequence[Floats]) -> None:
        """Overwrite one flat array per shard."""
        sums = Blocks(blocks, self.routes.counts, self.fetched.tables.widths)
        for block in blocks:
            # As bytes, NumPy hands it to memset.
            block.view(np.uint8).fill(0)
        self._add_to(sums)

    def _add_to(self, sums: Blocks) -> None:
        for use, gradient, _ in self._given:
            use.backward(sums, self.routes.where, gradient)

    def sparse(self) -> dict[int, SparseGradient]:
        """By the table's position."""
        fetched, counts = self.fetched, self.routes.counts
        tables = fetched.tables
        values = [
            np.zeros((rows, *spec.value_shape), np.float32)
            for rows, spec in zip(counts.sum(axis=0).tolist(), tables.specs, strict=True)
        ]
        self._add_to(Blocks(values, counts, tables.widths, by_table=True))
        cells = split(self.routes.ids, counts.reshape(-1).tolist())
        result = {}
        for table in self.tables:
            ids = np.concatenate(cells[table :: len(tables.specs)])
            share = Share(ids, values[table], counts[:, table].copy(), fetched.fences[:, table].copy())
            result[table] = SparseGradient._of(tables.origins[table], [share])
        return result


def _checked(fetched: Fetched, position: int, gradient: Any, path: str) -> Floats:
    use = fetched.uses[position]
    spec = fetched.tables.specs[use.table]
    return as_rows(gradient, use.input.shape + spec.value_shape, path).reshape(-1, spec._width)


def score_gradient(fetched: Fetched, position: int, gradient: Any, path: str) -> Floats:
    use = fetched.uses[position]
    if use.input.scores is None or fetched.rows is None:
        raise InvalidArgument(f"{path}: this lookup's ids have no scores")
    return use.score_backward(fetched.rows, fetched.routes.where, _checked(fetched, position, gradient, path))
