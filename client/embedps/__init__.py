"""The embedps client: embedding tables on a cluster of shards. Start with `connect`."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from embedps._core.old_names import OldModules as _OldModules

if _typing.TYPE_CHECKING:
    from embedps import init, optim, schema, testing
    from embedps._api.checkpoint import Checkpoint, RestoreResult
    from embedps._api.client import Client, connect
    from embedps._api.features import Feature, Features
    from embedps._api.local_features import LocalFeatures
    from embedps._api.lookup import FeatureLookup, Lookup
    from embedps._api.scaling import ScaleResult, ScalingStatus
    from embedps._api.schedule import CheckpointSchedule
    from embedps._api.shard_index import shard_index
    from embedps._api.status import CallTotals, ClusterStatus, CoordinatorStatus, ReplicaStatus, ShardStatus
    from embedps._api.table import Table
    from embedps._api.verification import ShardDigest
    from embedps._calls.gradient import SparseGradient
    from embedps._calls.push import PushResult
    from embedps._calls.stats import ShardStats, TableStats
    from embedps._calls.tallies import FeatureStats
    from embedps._core.errors import (
        AlreadyExists,
        CapacityExceeded,
        CursorExpired,
        DataLoss,
        Error,
        InvalidArgument,
        NotFound,
        OutcomeUnknown,
        PermissionDenied,
        Unauthenticated,
        Unavailable,
    )
    from embedps._core.hashing import hash_ids
    from embedps._core.spec import TableSpec
    from embedps._export.follower import Follower
    from embedps._export.rows import Rows

__version__ = "0.2.0"

__all__ = [
    "AlreadyExists",
    "CallTotals",
    "CapacityExceeded",
    "Checkpoint",
    "CheckpointSchedule",
    "Client",
    "ClusterStatus",
    "CoordinatorStatus",
    "CursorExpired",
    "DataLoss",
    "Error",
    "Feature",
    "FeatureLookup",
    "FeatureStats",
    "Features",
    "Follower",
    "InvalidArgument",
    "LocalFeatures",
    "Lookup",
    "NotFound",
    "OutcomeUnknown",
    "PermissionDenied",
    "PushResult",
    "ReplicaStatus",
    "RestoreResult",
    "Rows",
    "ScaleResult",
    "ScalingStatus",
    "ShardDigest",
    "ShardStats",
    "ShardStatus",
    "SparseGradient",
    "Table",
    "TableSpec",
    "TableStats",
    "Unauthenticated",
    "Unavailable",
    "connect",
    "hash_ids",
    "init",
    "optim",
    "schema",
    "shard_index",
    "testing",
]

_SUBMODULES = ("init", "optim", "schema", "testing", "v1")
_NAMES_BY_MODULE = {
    "_api.checkpoint": ("Checkpoint", "RestoreResult"),
    "_api.client": ("Client", "connect"),
    "_api.features": ("Feature", "Features"),
    "_api.local_features": ("LocalFeatures",),
    "_api.lookup": ("FeatureLookup", "Lookup"),
    "_api.scaling": ("ScaleResult", "ScalingStatus"),
    "_api.schedule": ("CheckpointSchedule",),
    "_api.status": ("CallTotals", "ClusterStatus", "CoordinatorStatus", "ReplicaStatus", "ShardStatus"),
    "_api.verification": ("ShardDigest",),
    "_api.table": ("Table",),
    "_calls.gradient": ("SparseGradient",),
    "_calls.push": ("PushResult",),
    "_calls.stats": ("ShardStats", "TableStats"),
    "_calls.tallies": ("FeatureStats",),
    "_core.errors": (
        "AlreadyExists",
        "CapacityExceeded",
        "CursorExpired",
        "DataLoss",
        "Error",
        "InvalidArgument",
        "NotFound",
        "OutcomeUnknown",
        "PermissionDenied",
        "Unauthenticated",
        "Unavailable",
    ),
    "_core.hashing": ("hash_ids",),
    "_api.shard_index": ("shard_index",),
    "_core.spec": ("TableSpec",),
    "_export.follower": ("Follower",),
    "_export.rows": ("Rows",),
}


_sys.meta_path.append(_OldModules())


def _load(name: str) -> _typing.Any:
    """Names load at their first use: most bring kernels with them, which take seconds to compile."""
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            value = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Hidden from type checkers, which would otherwise accept any name.
if not _typing.TYPE_CHECKING:
    __getattr__ = _load
