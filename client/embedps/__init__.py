"""The embedps client: embedding tables on a cluster of shards. Start with `connect`."""

from embedps import init, optim, schema, testing
from embedps._calls.push import PushResult
from embedps._calls.stats import ShardStats, TableStats
from embedps._checkpoint import Checkpoint, RestoreResult
from embedps._client import Client, connect
from embedps._errors import (
    AlreadyExists,
    CapacityExceeded,
    CursorExpired,
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    OutcomeUnknown,
    Unauthenticated,
    Unavailable,
)
from embedps._features import Feature, Features
from embedps._gradient import SparseGradient
from embedps._hashing import hash_ids
from embedps._lookup import FeatureLookup, Lookup
from embedps._placement import shard_index
from embedps._rows import Rows
from embedps._spec import TableSpec
from embedps._status import CallTotals, ClusterStatus, CoordinatorStatus, ShardStatus
from embedps._table import Table

__version__ = "0.1.0"

__all__ = [
    "AlreadyExists",
    "CallTotals",
    "CapacityExceeded",
    "Checkpoint",
    "Client",
    "ClusterStatus",
    "CoordinatorStatus",
    "CursorExpired",
    "DataLoss",
    "Error",
    "Feature",
    "FeatureLookup",
    "Features",
    "InvalidArgument",
    "Lookup",
    "NotFound",
    "OutcomeUnknown",
    "PushResult",
    "RestoreResult",
    "Rows",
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
