"""Checking a backward pass against finite differences."""

import dataclasses as _dataclasses
import uuid as _uuid
from typing import Any as _Any

import numpy as _np

from embedps import optim as _optim
from embedps import schema as _schema
from embedps._api.client import Client as _Client
from embedps._api.lookup import Lookup as _Lookup
from embedps._api.table import Table as _Table
from embedps._calls.inputs import read_ids as _read_ids
from embedps._core.checks import real_number as _real_number
from embedps._transport.connection import Connection as _Connection

__all__ = ["gradcheck"]

# The typical change of one value: far above float32's noise, and rarely enough to change a max.
_STEP = 1e-3


def gradcheck(table: _Table, ids: _Any, *, pooling: str | None = None, tolerance: float = 0.02) -> None:
    """Raise `AssertionError` unless pushed gradients agree with finite differences, and accumulate.

    Rows, and scores if there are any, are moved along a direction close to the gradient of a cost.
    It all happens on values of its own, in a scratch table shaped like `table`, which is left untouched.
    """
    tolerance = _real_number(tolerance, "tolerance", 0)
    keys, spec = _np.unique(_read_ids(ids, "ids", pooling).ids), table.spec
    # Rounding in transit would swamp the differences.
    connection = _Connection(_dataclasses.replace(table._connection.settings, wire_dtype="float32"))
    with _Client(connection) as client:
        scratch = client.create_table(
            f"gradcheck-{_uuid.uuid4().hex}",
            spec.value_shape,
            max(len(keys), 1) * len(connection.links),
            optimizer=_optim.SGD(1.0),
            index_num=spec.index_num,
            key_dtype=spec.key_dtype,
        )
        try:
            _Check(scratch, keys, ids, pooling, tolerance).run()
        finally:
            client.drop_table(scratch.name)


class _Check:
    def __init__(self, table: _Table, keys: _Any, ids: _Any, pooling: str | None, tolerance: float) -> None:
        self._table, self._keys, self._ids, self._pooling, self._tolerance = (
            table,
            keys,
            ids,
            pooling,
            tolerance,
        )
        self._random = _np.random.default_rng(0)
        self._rows = self._random.normal(size=(len(keys), *table.value_shape)).astype(_np.float32)
        self._scores = scores = _read_ids(ids, "ids", pooling).scores
        if scores is not None:
            # Ours keep only the signs: large scores would swallow the step, and equal ones tie in a max.
            sizes = self._random.permutation(_np.linspace(0.5, 1.5, len(scores), dtype=_np.float32))
            self._scores = _np.copysign(sizes, scores)
        self._target = self._random.normal(size=self._lookup(self._rows, self._scores).embeddings.shape)

    def _lookup(self, rows: _Any, scores: _Any) -> _Lookup:
        self._table.put(self._keys, rows)
        ids = self._ids
        if scores is not None:
            leaves = zip(ids.field_names(), ids.field_blobs(), strict=True)
            blobs = [scores if name.endswith("values:values") else blob for name, blob in leaves]
            ids = _schema.from_blob_list(ids, blobs)
        return self._table.lookup(ids, pooling=self._pooling, train=False)

    def _cost(self, rows: _Any, scores: _Any) -> float:
        return float(_np.sum((self._lookup(rows, scores).embeddings - self._target) ** 2) / 2)

    def _pushed(self, *push: _Any) -> _Any:
        """The gradient that the shards applied, read off the rows."""
        self._table.push_gradient(*push)
        return self._rows - self._table.get(self._keys, insert=False)

    def _step_along(self, gradient: _Any) -> _Any:
        # The noise exposes a gradient that is wrongly zero somewhere.
        size = _np.sqrt(_np.mean(_np.square(gradient, dtype=float))) or 1.0
        return _STEP * (gradient / size + 0.3 * self._random.normal(size=gradient.shape))

    def _compare(self, what: str, numeric: float, analytic: float) -> None:
        if not abs(numeric - analytic) <= self._tolerance * max(abs(numeric), abs(analytic)):
            raise AssertionError(
                f"{what}: finite differences give {numeric:.6g}, the backward pass {analytic:.6g}"
            )

    def run(self) -> None:
        if not len(self._keys):
            return
        rows, scores = self._rows, self._scores
        lookup = self._lookup(rows, scores)
        grads = lookup.embeddings - self._target
        gradient = self._pushed(lookup, grads)
        step = self._step_along(gradient)
        numeric = (self._cost(rows + step, scores) - self._cost(rows - step, scores)) / 2
        self._compare("rows", numeric, float(_np.sum(gradient * step)))

        lookup = self._lookup(rows, scores)
        twice = self._pushed(lookup.gradient(grads) + lookup.gradient(grads))
        self._compare("rows, accumulated twice", 2 * numeric, float(_np.sum(twice * step)))

        if scores is not None:
            gradient = lookup.score_gradient(grads)
            step = self._step_along(gradient)
            numeric = (self._cost(rows, scores + step) - self._cost(rows, scores - step)) / 2
            self._compare("scores", numeric, float(_np.sum(gradient * step)))
