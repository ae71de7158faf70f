"""A shard's whole state in one file: this header, then an image of each table."""

import copy
import struct
from pathlib import Path
from random import Random

import numpy as np

from embedps.v1.storage_pb2 import SnapshotHeader, StoredOutcome, StoredSession
from embedps_server.log.frames import FrameWriter, open_file
from embedps_server.log.images import load_exact
from embedps_server.log.kinds import MESSAGE, METHOD_OF, OF_CALL, SNAPSHOT_FILE
from embedps_server.machine.disk import Disk
from embedps_server.replication.history import History
from embedps_server.store.sessions import Outcome, Session, Sessions
from embedps_server.store.state import ShardState


def begin_snapshot(writer: FrameWriter, number: int, state: ShardState, history: History) -> None:
    header = SnapshotHeader(
        cluster=state.cluster,
        index=state.home.index,
        shards=state.home.shards,
        revision=state.revision,
        change=state.change,
        tables=len(state.tables),
        lost=state.lost.values(),
        sessions=[_stored(*each) for each in state.sessions.active.items()],
        retired_sessions=np.fromiter(state.sessions.retired.items(), (np.uint64, 2)).tobytes(),
        history=history.to_message(),
        sources=state.sources,
    )
    writer.begin(SNAPSHOT_FILE, number)
    writer.append(MESSAGE, header.SerializeToString())


def read_snapshot(disk: Disk, path: Path, number: int, random: Random) -> tuple[ShardState, History]:
    with open_file(disk, path, SNAPSHOT_FILE, number) as reader:
        header = reader.message(SnapshotHeader)
        state = ShardState.empty(header.cluster, header.index, header.shards, header.revision, random)
        state.tables = load_exact(reader, header.tables, state.home)
    state.change, state.sources = header.change, copy.deepcopy(header.sources)
    state.lost = {status.info.incarnation: status for status in header.lost}
    retired = struct.iter_unpack("<QQ", header.retired_sessions)
    state.sessions = Sessions([(each.id, _loaded(each)) for each in header.sessions], retired)
    return state, History.from_message(copy.deepcopy(header.history))


def _stored(id_: int, session: Session) -> StoredSession:
    outcomes = [
        StoredOutcome(sequence=sequence, kind=OF_CALL[method], numbers=numbers, evicted=evicted.tobytes())
        for sequence, (method, numbers, evicted) in session.outcomes.items()
    ]
    return StoredSession(id=id_, floor=session.floor, outcomes=outcomes)


def _loaded(stored: StoredSession) -> Session:
    outcomes = {
        each.sequence: Outcome(
            METHOD_OF[each.kind], list(each.numbers), np.frombuffer(each.evicted, np.int64)
        )
        for each in stored.outcomes
    }
    return Session(stored.floor, outcomes, sum(outcome.bytes for outcome in outcomes.values()))
