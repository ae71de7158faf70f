"""Rows that hold NaN or infinity, which no table takes but an old one may have."""

import numpy as np

from embedps._core.jit import Floats, Ints

_MOST_NAMED = 20


class NonFiniteRows:
    """Counts them, and as text names the first by id."""

    def __init__(self) -> None:
        self.count = 0
        self._named: list[int] = []

    def add(self, ids: Ints, rows: Floats) -> None:
        found = ids[~np.isfinite(rows).all(axis=tuple(range(1, rows.ndim)))]
        self.count += len(found)
        self._named += found[: _MOST_NAMED - len(self._named)].tolist()

    def __str__(self) -> str:
        rows = "row of id" if self.count == 1 else "rows of the ids"
        more = f" and {self.count - _MOST_NAMED:,} more" if self.count > _MOST_NAMED else ""
        return f"NaN or infinity in the {rows} {', '.join(map(str, self._named))}{more}"
