"""What checkpoint calls take and return."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from embedps._api.table import Table
from embedps._core.checks import checked_name
from embedps._core.errors import InvalidArgument
from embedps._core.limits import MAX_METADATA_BYTES
from embedps.v1.coordinator_pb2 import CheckpointInfo


@dataclass(frozen=True)
class Checkpoint:
    """`tables` holds names. `shards` wrote it, with `rows` rows in `bytes` bytes."""

    name: str
    created: datetime
    tables: list[str]
    metadata: dict[str, Any]
    shards: int
    rows: int
    bytes: int


@dataclass(frozen=True)
class RestoreResult:
    """`rows` were loaded into `tables`; `dropped` least recent ones found no room on their shard.

    `changed` says, by table, how the checkpoint's spec differs from the one that it replaced.
    """

    tables: list[str]
    rows: int
    dropped: int
    metadata: dict[str, Any]
    changed: dict[str, str] = field(default_factory=dict, kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of 0.1.0 lack the last.
        self.__dict__.update({"changed": {}} | state)


def checkpoint_from(info: CheckpointInfo) -> Checkpoint:
    created = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=info.created)
    tables = [spec.name for spec in info.tables]
    return Checkpoint(
        info.name, created, tables, json.loads(info.metadata or "{}"), info.shards, info.rows, info.bytes
    )


def metadata_text(metadata: Any) -> str:
    if not isinstance(metadata, dict | None):
        raise InvalidArgument(f"metadata: expected a dict, got {type(metadata).__name__}")
    try:
        text = json.dumps(metadata or {})
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"metadata: expected what JSON can hold: {error}") from error
    if len(text) > MAX_METADATA_BYTES:
        raise InvalidArgument(f"metadata: expected at most {MAX_METADATA_BYTES:,} bytes, got {len(text):,}")
    return text


def table_name(table: Any) -> str:
    return table.name if isinstance(table, Table) else checked_name(table, "table")


def table_names(tables: Iterable[str | Table] | None) -> list[str]:
    """Empty for None, which means all."""
    if tables is None:
        return []
    names = [table_name(table) for table in ([tables] if isinstance(tables, str | Table) else tables)]
    if not names:
        raise InvalidArgument("tables: expected at least one, or None for all")
    return names
