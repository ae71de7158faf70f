"""A shard's whole state in one file: this header, then an image of each table."""

from pathlib import Path
from random import Random

from embedps._core.messages import copied
from embedps.v1.storage_pb2 import SnapshotHeader
from embedps_server.log.frames import FrameWriter, open_file
from embedps_server.log.images import load_exact
from embedps_server.log.kinds import MESSAGE, SNAPSHOT_FILE
from embedps_server.machine.disk import Disk
from embedps_server.replication.history import History
from embedps_server.store.sessions import Sessions
from embedps_server.store.state import ShardState
from embedps_server.store.stored_sessions import loaded_floors, loaded_session, stored_floors, stored_session


def begin_snapshot(writer: FrameWriter, number: int, state: ShardState, history: History) -> None:
    header = SnapshotHeader(
        cluster=state.cluster,
        index=state.home.index,
        shards=state.home.shards,
        revision=state.revision,
        change=state.change,
        tables=len(state.tables),
        lost=state.lost.values(),
        sessions=[stored_session(*each) for each in state.sessions.active.items()],
        retired_sessions=stored_floors(state.sessions.dormant.items()),
        history=history.to_message(),
        sources=state.sources,
        epoch=state.epoch,
        retirement=state.retirement,
        heritage=state.heritage,
    )
    writer.begin(SNAPSHOT_FILE, number)
    writer.append(MESSAGE, header.SerializeToString())


def read_snapshot(disk: Disk, path: Path, number: int, random: Random) -> tuple[ShardState, History]:
    with open_file(disk, path, SNAPSHOT_FILE, number) as reader:
        header = reader.message(SnapshotHeader)
        state = ShardState.empty(
            header.cluster, header.index, header.shards, header.revision, random, header.epoch
        )
        state.tables = load_exact(reader, header.tables, state.home)
    state.change, state.sources = header.change, copied(header.sources)
    state.lost = {status.info.incarnation: status for status in header.lost}
    state.retirement, state.heritage = copied(header.retirement), copied(header.heritage)
    state.sessions = Sessions(map(loaded_session, header.sessions), loaded_floors(header.retired_sessions))
    return state, History.from_message(copied(header.history))
