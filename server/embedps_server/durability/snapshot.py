"""A shard's whole state in one file."""

from pathlib import Path

from embedps.v1.storage_pb2 import SnapshotHeader
from embedps_server.durability.frames import MESSAGE, new_file, open_file
from embedps_server.durability.table_file import StoredImage, write_table
from embedps_server.store.image import load_exact
from embedps_server.store.sessions import Sessions
from embedps_server.store.state import ShardState

_TYPE = b"SNAP"


def write_snapshot(path: Path, number: int, state: ShardState) -> None:
    header = SnapshotHeader(
        cluster=state.cluster,
        index=state.index,
        shards=state.shards,
        revision=state.revision,
        tables=len(state.tables),
        lost=state.lost.values(),
        sessions=state.sessions.stored(),
    )
    with new_file(path, _TYPE, number, in_place=True) as writer:
        writer.append(MESSAGE, header.SerializeToString())
        for table in state.tables.values():
            write_table(writer, table)


def read_snapshot(path: Path, number: int) -> ShardState:
    with open_file(path, _TYPE, number) as reader:
        header = reader.message(SnapshotHeader)
        tables = [load_exact(StoredImage(reader)) for _ in range(header.tables)]
    return ShardState(
        header.cluster,
        header.index,
        header.shards,
        header.revision,
        {table.info.incarnation: table for table in tables},
        {status.info.incarnation: status for status in header.lost},
        Sessions(header.sessions),
    )
