"""Rebuilding a shard's state from its folder. It only reads."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from random import Random
from typing import BinaryIO, NamedTuple

from embedps._core.errors import DataLoss
from embedps.v1.control_pb2 import Change
from embedps.v1.scaling_pb2 import Inheritance
from embedps.v1.shard_pb2 import Call, RegisterReply
from embedps.v1.storage_pb2 import Retirement
from embedps_server.log.folder import JOURNAL, RESTORE, SNAPSHOT, ShardFolder
from embedps_server.log.frames import VERSION, Frame, open_stream
from embedps_server.log.journal import LEAST_RECORD_BYTES, history_with
from embedps_server.log.journal_file import JournalEnd, JournalReader
from embedps_server.log.kinds import (
    COMMIT,
    CONTINUED,
    DIGEST,
    EXPIRE,
    INHERIT,
    REGISTER,
    RETIRE,
    TERM,
)
from embedps_server.log.restores import read_restored
from embedps_server.log.snapshot import read_snapshot
from embedps_server.replication.history import History
from embedps_server.store.calls import CALLS, expire
from embedps_server.store.catalog_change import CatalogChange
from embedps_server.store.state import ShardState
from embedps_server.store.stored_sessions import METHOD_OF
from embedps_server.store.succession.inheriting import Inheriting

_log = logging.getLogger("embedps")


class Recovered(NamedTuple):
    state: ShardState
    # The snapshot's number, and the state's revision and size in it.
    snapshot: int
    snapshot_revision: int
    snapshot_bytes: int
    # What was read beyond the snapshot.
    backlog: int
    end: JournalEnd
    # As in `Journal`.
    history: History
    bases: dict[int, int]
    # Whether any of the files has an older format.
    outdated: bool


class _Replay:
    """Applies journals to the state of a snapshot."""

    def __init__(self, folder: ShardFolder, state: ShardState, history: History, up_to: int | None) -> None:
        self._folder, self._state, self._up_to = folder, state, up_to
        self.history, self.backlog = history, 0

    def run(self, reader: JournalReader) -> JournalEnd | None:
        """None if another journal continues it."""
        self._state.keeps_rows_finite = reader.version > 1
        while True:
            if self._up_to is not None and self.history.end >= self._up_to:
                return reader.end._replace(is_cut=True)
            end, frame = reader.end, reader.next_record()
            if frame is None:
                return end
            if frame.kind == CONTINUED:
                # A power loss may keep this record, if it was never synced, and not the next file.
                needed = reader.version == 1 or reader.offset <= reader.promised
                return None if needed or _opens(self._folder, end.number + 1) else end
            size = len(frame.message) + len(frame.data) + replay(self._folder, self._state, frame)
            self.backlog += max(size, LEAST_RECORD_BYTES)
            self.history = history_with(self.history, frame)


def recover(folder: ShardFolder, random: Random, up_to: int | None = None) -> Recovered:
    """With `up_to`, it leaves out the journals' records after that one."""
    snapshots, journals = folder.numbers(SNAPSHOT), folder.numbers(JOURNAL)
    if not snapshots:
        raise DataLoss(
            f"{folder.file(SNAPSHOT, journals[0]) if journals else folder.path} is missing or empty"
        )
    first = number = snapshots[-1]
    state, history = read_snapshot(folder.disk, folder.file(SNAPSHOT, first), first, random)
    revision, size, outdated, end = state.revision, state.bytes, False, None
    replayed, bases = _Replay(folder, state, history, up_to), {}
    while end is None:
        with _open_journal(folder, number) as reader:
            outdated |= reader.version != VERSION
            bases[number] = replayed.history.end
            end = replayed.run(reader)
        number += 1
    state.keeps_rows_finite = True
    if not end.is_cut:
        if any(_promises_records(folder, each) for each in journals if each > end.number):
            raise DataLoss(f"{reader.name} is cut short: later journals go on without it")
        if end.number < journals[-1] or reader.unsynced_bytes_lost:
            _log.warning("%s ends early: calls that were not on the disk yet may be lost", reader.name)
    return Recovered(state, first, revision, size, replayed.backlog, end, replayed.history, bases, outdated)


@contextmanager
def _open_journal(folder: ShardFolder, number: int) -> Iterator[JournalReader]:
    path = folder.file(JOURNAL, number)
    with open_stream(folder.disk, path) as stream:
        yield JournalReader(stream, str(path), number, folder.disk)


def _opens(folder: ShardFolder, number: int) -> bool:
    with suppress(DataLoss), _open_journal(folder, number):
        return True
    return False


def _promises_records(folder: ShardFolder, number: int) -> bool:
    with suppress(DataLoss), _open_journal(folder, number) as reader:
        end = folder.disk.size(folder.file(JOURNAL, number)) if reader.version == 1 else reader.promised
        return end > reader.offset
    return False


def replay(folder: ShardFolder, state: ShardState, frame: Frame, restore: BinaryIO | None = None) -> int:
    """Apply one record. Returns the bytes that it read from its restore file, which may be open already."""
    if frame.kind == REGISTER:
        state.sessions.register(RegisterReply.FromString(frame.message).session)
    elif frame.kind == EXPIRE:
        expire(state, Call.FromString(frame.message))
    elif frame.kind == RETIRE:
        state.retirement = Retirement.FromString(frame.message)
    elif frame.kind == INHERIT:
        Inheriting(state, Inheritance.FromString(frame.message), frame.data, lambda _size: None).apply()
    elif frame.kind == COMMIT:
        change = Change.FromString(frame.message)
        CatalogChange.decided(
            state, change, read_restored(folder, change, state.home, restore)
        ).apply_at_once()
        return folder.disk.size(folder.file(RESTORE, change.revision))
    elif frame.kind not in (TERM, DIGEST):
        kind = CALLS[METHOD_OF[frame.kind]]
        call = kind(state, kind.request_type.FromString(frame.message), frame.data)
        # No budget: what was acknowledged must load.
        call.prepare(lambda _size: None)
        call.apply()
        call.finish()
    return 0
