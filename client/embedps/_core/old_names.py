"""The names by which pickles of 0.1.0 refer to classes and attributes that have moved since.

A pickle imports each class's module by name, so the modules that are gone are made up on request.
"""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module that is gone, where its classes are now.
_MODULES = {
    "embedps._batch": "embedps._calls",
    "embedps._batch.blocks": "embedps._calls.blocks",
    "embedps._batch.inputs": "embedps._calls.inputs",
    "embedps._batch.routing": "embedps._calls.routing",
    "embedps._batch.table_set": "embedps._calls.table_set",
    "embedps._calls.lookup": "embedps._calls.fetch",
    "embedps._checkpoint": "embedps._api.checkpoint",
    "embedps._client": "embedps._api.client",
    "embedps._errors": "embedps._core.errors",
    "embedps._features": "embedps._api.features",
    "embedps._gradient": "embedps._calls.gradient",
    "embedps._hashing": "embedps._core.hashing",
    "embedps._lookup": "embedps._api.lookup",
    "embedps._placement": "embedps._api.shard_index",
    "embedps._rows": "embedps._export.rows",
    "embedps._spec": "embedps._core.spec",
    "embedps._status": "embedps._api.status",
    "embedps._table": "embedps._api.table",
}
_CLASSES = {"Share": "Term", "Use": "RoutedFeature"}
_ATTRIBUTES = {"_shares": "_terms", "uses": "features"}


class OldModules:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        today = vars(importlib.import_module(_MODULES[module.__name__]))
        vars(module).update({name: each for name, each in today.items() if not name.startswith("__")})
        vars(module).update({old: today[new] for old, new in _CLASSES.items() if new in today})


def set_renamed_state(self: Any, state: Any) -> None:
    """The `__setstate__` of a class with a renamed attribute. With slots, the state is a pair."""
    for name, value in (state[1] if isinstance(state, tuple) else state).items():
        setattr(self, _ATTRIBUTES.get(name, name), value)
