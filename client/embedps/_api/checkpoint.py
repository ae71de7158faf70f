"""What checkpoint calls take and return, and restoring."""

import json
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from embedps._api.table import Table
from embedps._core.checks import checked_name
from embedps._core.errors import InvalidArgument, Unavailable
from embedps._core.limits import MAX_METADATA_BYTES
from embedps._core.spec import TableSpec
from embedps._transport.connection import Connection
from embedps.v1.coordinator_pb2 import (
    CheckpointInfo,
    Operation,
    RestoreCheckpointRequest,
    RestoreTableAsRequest,
)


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


def time_from(microseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)


def checkpoint_from(info: CheckpointInfo) -> Checkpoint:
    created, tables = time_from(info.created), [spec.name for spec in info.tables]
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


def restore(
    connection: Connection,
    live_tables: Callable[[], list[Table]],
    name: str,
    tables: list[str],
    as_name: str | None,
) -> RestoreResult:
    name = checked_name(name, "checkpoint")
    before: dict[str, TableSpec] = {}

    def finish(done: Operation) -> RestoreResult:
        specs = {info.spec.name: connection.tables.learn(info).spec for info in done.tables}
        differences = {key: spec._differences(before.get(key, spec)) for key, spec in specs.items()}
        changed = {key: text for key, text in differences.items() if text}
        for key, text in changed.items():
            warnings.warn(f"the restore changed the spec of table {key!r}: now {text}", stacklevel=6)
        metadata = checkpoint_from(done.checkpoint).metadata
        return RestoreResult(list(specs), done.rows, done.dropped, metadata, changed=changed)

    def in_place() -> RestoreResult:
        try:
            before.update({table.name: table.spec for table in live_tables()})
        except Unavailable as error:
            raise Unavailable(str(error), error.shards, in_place) from None
        return connection.change("RestoreCheckpoint", request, finish)

    if as_name is None:
        request = RestoreCheckpointRequest(name=name, tables=tables)
        return in_place()
    if len(tables) != 1:
        raise InvalidArgument(
            f"as_name: expected exactly one table to give it to, got {len(tables) or 'all'}"
        )
    renaming = RestoreTableAsRequest(name=name, table=tables[0], new_name=checked_name(as_name, "table"))
    return connection.change("RestoreTableAs", renaming, finish)
