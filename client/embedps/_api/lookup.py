"""What a lookup returns."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from embedps import schema
from embedps._calls.backward import Backward, score_gradient
from embedps._calls.fetch import Fetched
from embedps._calls.gradient import SparseGradient
from embedps._calls.inputs import output_record
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Floats, Ints


def _record(fetched: Fetched, position: int) -> schema.Struct:
    feature = fetched.features[position]
    shape = fetched.tables.specs[feature.table].value_shape
    return output_record(feature.input, fetched.embeddings[position], fetched.evicted[feature.table], shape)


class Lookup:
    """The result of `table.lookup`. Pass it to `push_gradient`.

    `embeddings` is float32 and belongs to the caller. `evicted` holds the ids that this call pushed out.
    """

    def __init__(self, fetched: Fetched) -> None:
        self._fetched = fetched
        self.embeddings: Floats = fetched.embeddings[0]
        self.evicted: Ints = fetched.evicted[0]

    @cached_property
    def record(self) -> schema.Struct:
        """`Struct(ids, embeddings)`. A list comes back as a `ListWithEvicted`."""
        return _record(self._fetched, 0)

    def _backward(self, grads: Any) -> Backward:
        path = f"{self._fetched.tables.label}: grads"
        if grads is None:
            raise InvalidArgument(f"{path}: expected an array of shape {self.embeddings.shape}, got None")
        return Backward(self._fetched, [grads], [path])

    def gradient(self, grads: Any) -> SparseGradient:
        """The gradient of each distinct row, from `grads`, which is shaped like `embeddings`."""
        return self._backward(grads).sparse()[0]

    def score_gradient(self, grads: Any) -> Floats:
        """For a scored list, the gradient of each score."""
        return score_gradient(self._fetched, 0, grads, "grads")

    def __repr__(self) -> str:
        return f"Lookup(embeddings of shape {self.embeddings.shape}, {len(self.evicted)} evicted)"


class FeatureLookup:
    """The result of `features.lookup`: `embeddings` by feature, and `evicted` by table.

    Gradients are a dict or a `Struct` by feature. `None` says that a feature gets none; a feature with
    `stop_gradient`, or whose table is not trainable, may be left out.
    """

    def __init__(self, names: Sequence[str], fetched: Fetched) -> None:
        self._names, self._fetched = names, fetched
        self.embeddings: dict[str, Floats] = dict(zip(names, fetched.embeddings, strict=True))
        self.evicted: dict[str, Ints] = {
            spec.name: ids for spec, ids in zip(fetched.tables.specs, fetched.evicted, strict=True)
        }

    @cached_property
    def record(self) -> schema.Struct:
        """Each feature's `Struct(ids, embeddings)`."""
        return schema.Struct(*[(name, _record(self._fetched, i)) for i, name in enumerate(self._names)])

    def _backward(self, grads: Any) -> Backward:
        fetched = self._fetched
        optional = [
            name
            for name, feature in zip(self._names, fetched.features, strict=True)
            if feature.stop_gradient or not fetched.tables.specs[feature.table].trainable
        ]
        given = by_feature(grads, self._names, "grads", optional)
        return Backward(fetched, given, [f"grads:{name}" for name in self._names])

    def gradient(self, grads: Any) -> dict[str, SparseGradient]:
        """One gradient per table that gets any, by the table's name."""
        specs = self._fetched.tables.specs
        return {specs[table].name: gradient for table, gradient in self._backward(grads).sparse().items()}

    def score_gradient(self, feature: str, grads: Any) -> Floats:
        """For a scored feature, the gradient of each score, from the gradient of its embeddings."""
        if feature not in self._names:
            raise InvalidArgument(f"unknown feature {feature!r}; expected one of {list(self._names)}")
        return score_gradient(self._fetched, self._names.index(feature), grads, f"grads:{feature}")

    def __repr__(self) -> str:
        return f"FeatureLookup({ {name: each.shape for name, each in self.embeddings.items()} })"


def by_feature(given: Any, names: Sequence[str], what: str, optional: Sequence[str] = ()) -> list[Any]:
    """The entries of a dict or a `Struct` in the order of `names`, which may be paths into a struct."""
    if isinstance(given, schema.Struct):
        given = _flattened(given, names)
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{what}: expected a dict or a Struct by feature, got {type(given).__name__}")
    known = set(names)
    for name in given:
        if name not in known:
            raise InvalidArgument(f"{what}: unknown feature {name!r}; expected {list(names)}")
    for name in names:
        if name not in given and name not in optional:
            raise InvalidArgument(f"{what}: feature {name!r} is missing")
    return [given.get(name) for name in names]


def _flattened(record: schema.Struct, names: Sequence[str], prefix: str = "") -> dict[str, schema.Field]:
    fields: dict[str, schema.Field] = {}
    for name, field in record.fields.items():
        if isinstance(field, schema.Struct) and prefix + name not in names:
            fields |= _flattened(field, names, f"{prefix}{name}:")
        else:
            fields[prefix + name] = field
    return fields
