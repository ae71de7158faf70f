"""Many features in many tables, with one request per shard."""

import copy
import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from embedps import schema
from embedps._api.lookup import FeatureLookup, by_feature
from embedps._api.table import Table, clone_tables
from embedps._calls.backward import Backward
from embedps._calls.fetch import FeatureQuery, fetch
from embedps._calls.gradient import SparseGradient
from embedps._calls.inputs import check_pooling, output_type, read_ids
from embedps._calls.push import PushResult, push_backward, push_sparse
from embedps._calls.tallies import FeatureStats, Tally
from embedps._core.checks import flag, real_number, whole_number
from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_ids
from embedps._export.rows import Rows
from embedps._transport.connection import Connection
from embedps.init import Initializer


@dataclass(frozen=True)
class Feature:
    """How one input is looked up in `table`, a name or a handle, or `Rows`.

    With `stop_gradient` its ids are only read: never admitted, never trained. `padding_id` is a literal
    id that is never looked up, reads as zeros and is left out of lengths. With `salt`, the ids, which
    may then be text, as may `padding_id`, first go through `hash_ids`.
    """

    table: str | Table | Rows
    pooling: str | None = None
    stop_gradient: bool = False
    padding_id: int | str | None = None
    salt: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.table, str | Table | Rows):
            raise InvalidArgument(f"Feature: expected a table, its name or Rows, got {self.table!r:.80}")
        check_pooling(self.pooling, "Feature")
        flag(self.stop_gradient, "Feature: stop_gradient")
        if self.padding_id is not None and not (isinstance(self.padding_id, str) and self.salt is not None):
            padding_id = whole_number(self.padding_id, "Feature: padding_id", -(2**63), 2**64 - 1)
            object.__setattr__(self, "padding_id", int(as_ids(padding_id)))
        if not isinstance(self.salt, str | None):
            raise InvalidArgument(f"Feature: salt: expected text, got {self.salt!r:.80}")


def check_features(features: Any) -> None:
    if not isinstance(features, Mapping) or not features:
        raise InvalidArgument("features: expected a dict with at least one Feature")
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, Feature):
            raise InvalidArgument(
                f"features: expected names with a Feature each, got {name!r}: {feature!r:.80}"
            )


class Features:
    """A group of features, from `client.features`. Those that share a table share its lookup and update."""

    def __init__(
        self, connection: Connection, features: dict[str, Feature], tables: dict[str, Table]
    ) -> None:
        """Each feature names its table, which is in `tables`."""
        self._connection, self._features, self._tables = connection, features, tables
        self._names = tuple(features)
        self._keys = [tables[str(feature.table)]._key for feature in features.values()]
        self._tallies = {name: Tally() for name in features}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy counts from 0."""
        vars(self).update(state, _tallies={name: Tally() for name in state["_features"]})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tallies"}

    def stats(self) -> dict[str, FeatureStats]:
        """By feature: the `ids` that this object has looked up, and the `misses` among them."""
        return {name: tally.stats() for name, tally in self._tallies.items()}

    @property
    def features(self) -> Mapping[str, Feature]:
        """By name, each with the name of its table."""
        return MappingProxyType(self._features)

    @property
    def tables(self) -> Mapping[str, Table]:
        return MappingProxyType(self._tables)

    def __repr__(self) -> str:
        return f"Features({self._features})"

    def _queries(self, batch: Any) -> list[FeatureQuery]:
        inputs = by_feature(batch, self._names, "batch")
        return [
            FeatureQuery(
                key,
                read_ids(given, name, feature.pooling, feature.padding_id, feature.salt),
                feature.stop_gradient,
                self._tallies[name],
            )
            for (name, feature), key, given in zip(self._features.items(), self._keys, inputs, strict=True)
        ]

    def lookup(self, batch: Any, *, train: bool = True) -> FeatureLookup:
        """`batch` is a `Struct`, or a dict of arrays and records, with exactly these features."""
        return fetch(
            self._connection, self._queries(batch), flag(train, "train"), partial(FeatureLookup, self._names)
        )

    def lookup_async(self, batch: Any, *, train: bool = True) -> Future[FeatureLookup]:
        """`lookup` in the background. The batch's arrays may be reused at once."""
        queries = [each._replace(input=each.input.detached()) for each in self._queries(batch)]
        wrap = partial(FeatureLookup, self._names)
        return self._connection.in_background(fetch, self._connection, queries, flag(train, "train"), wrap)

    def push_gradient(self, lookup: Any, grads: Any = None, *, lr: Any = None) -> PushResult:
        """Apply a lookup's gradients by feature, or a dict of `SparseGradient` by table, alone.

        `lr` is a number, or a dict of them by table. The counts are summed over the tables.
        """
        if isinstance(lookup, FeatureLookup):
            return push_backward(self._connection, self._backward(lookup, grads), self._rates(lr))
        return push_sparse(self._connection, self._sparse(lookup, grads), self._rates(lr))

    def push_gradient_async(self, lookup: Any, grads: Any = None, *, lr: Any = None) -> Future[PushResult]:
        """`push_gradient` in the background. The arrays may be reused at once."""
        if isinstance(lookup, FeatureLookup):
            backward = self._backward(lookup, grads)
            backward.check_inputs()
            keys = lookup._fetched.tables.incarnations
            gradients = {keys[table]: gradient for table, gradient in backward.sparse().items()}
        else:
            gradients = copy.deepcopy(self._sparse(lookup, grads))
        return self._connection.in_background(push_sparse, self._connection, gradients, self._rates(lr))

    def _backward(self, lookup: FeatureLookup, grads: Any) -> Backward:
        for origin in lookup._fetched.tables.origins:
            if origin.cluster != self._connection.cluster or origin.incarnation not in self._keys:
                raise InvalidArgument(
                    f"push: got a lookup of table {origin.name!r}, which is not of these features"
                )
        return lookup._backward(grads)

    def _by_table(self, given: Mapping[str, Any], what: str) -> dict[int, Any]:
        for name in given.keys() - self._tables.keys():
            raise InvalidArgument(f"{what}: unknown table {name!r}; expected some of {list(self._tables)}")
        return {self._tables[name]._key: value for name, value in given.items()}

    def _sparse(self, gradients: Any, grads: Any) -> dict[int, SparseGradient]:
        if (
            grads is None
            and isinstance(gradients, Mapping)
            and all(isinstance(each, SparseGradient) for each in gradients.values())
        ):
            return self._by_table(gradients, "push")
        raise InvalidArgument(
            "push: expected these features' lookup with grads, or a dict of SparseGradient by table"
        )

    def _rates(self, lr: Any) -> dict[int, float]:
        rates = {} if lr is None else lr if isinstance(lr, Mapping) else dict.fromkeys(self._tables, lr)
        return {key: real_number(rate, "lr", 0) for key, rate in self._by_table(rates, "lr").items()}

    def output_schema(self, batch: Any) -> schema.Struct:
        """The name, dtype and item shape of each feature's embeddings, without a call.

        `batch` may also be a record without data.
        """
        fields = []
        inputs = by_feature(batch, self._names, "batch")
        for (name, feature), given in zip(self._features.items(), inputs, strict=True):
            if isinstance(given, schema.Field) and not given.has_blobs():
                empty = [
                    np.empty((0, *kind.shape), kind.base if kind.kind != "V" or kind.shape else np.int64)
                    for kind in given.field_types()
                ]
                given = schema.from_blob_list(given, empty)
            shape = read_ids(given, name, feature.pooling, feature.padding_id, feature.salt).shape
            fields.append(
                (name, schema.Scalar(output_type(shape, self._tables[str(feature.table)].value_shape)))
            )
        return schema.Struct(*fields)

    def clone(self, prefix: str, init: str | Initializer = "same") -> "Features":
        """The same features on clones of the tables, each named `prefix.name`."""
        features = {
            name: dataclasses.replace(feature, table=f"{prefix}.{feature.table}")
            for name, feature in self._features.items()
        }
        sources = {f"{prefix}.{name}": table._key for name, table in self._tables.items()}
        return clone_tables(self._connection, sources, init, partial(Features, self._connection, features))
