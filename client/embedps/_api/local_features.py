"""A group of features on local rows, which needs no cluster."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

from embedps import schema
from embedps._api.features import Feature, check_features
from embedps._api.lookup import by_feature
from embedps._calls.inputs import read_ids
from embedps._core.errors import InvalidArgument
from embedps._export.local_lookup import LocalLookup
from embedps._export.rows import Rows


class LocalFeatureLookup:
    """The result of `LocalFeatures.lookup`: `embeddings` by feature."""

    def __init__(self, lookups: dict[str, LocalLookup]) -> None:
        self._lookups = lookups
        self.embeddings = {name: each.embeddings for name, each in lookups.items()}

    @cached_property
    def record(self) -> schema.Struct:
        """Each feature's `Struct(ids, embeddings)`."""
        return schema.Struct(*[(name, each.record) for name, each in self._lookups.items()])


class LocalFeatures:
    """Features that each have `Rows`, or a follower, in place of a table. `client.features` gives it too."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        check_features(features)
        self._features = dict(features)
        self._rows: dict[str, Rows] = {}
        for name, feature in features.items():
            if not isinstance(feature.table, Rows):
                raise InvalidArgument(
                    f"features: expected Rows for all or for none, got a table for {name!r}"
                )
            self._rows[name] = feature.table

    @property
    def features(self) -> Mapping[str, Feature]:
        return MappingProxyType(self._features)

    def lookup(self, batch: Any, *, train: bool = False) -> LocalFeatureLookup:
        """As `Features.lookup(batch, train=False)`. Features of the same rows see one version of them."""
        if train:
            raise InvalidArgument("lookup: Rows are only read, so expected train=False")
        versions = {id(rows): rows._map for rows in self._rows.values()}
        lookups = {}
        for name, given in zip(self._rows, by_feature(batch, list(self._rows), "batch"), strict=True):
            rows, feature = self._rows[name], self._features[name]
            read = read_ids(given, name, feature.pooling, feature.padding_id, feature.salt)
            lookups[name] = LocalLookup(versions[id(rows)], read, rows.default_value)
        return LocalFeatureLookup(lookups)

    def __repr__(self) -> str:
        return f"LocalFeatures({self._features})"
