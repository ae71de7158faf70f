"""Keeping a shard's state in its folder."""

import contextlib
import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NoReturn

from embedps._core.errors import DataLoss, InvalidArgument, Unavailable
from embedps._core.files import SyncFailed
from embedps._core.jit import Bytes
from embedps.v1.control_pb2 import Change
from embedps_server.config import ShardConfig
from embedps_server.log.folder import JOURNAL, RESTORE, SNAPSHOT, ShardFolder
from embedps_server.log.frames import NO_DATA, Frame, FrameWriter, Progress
from embedps_server.log.journal import LEAST_RECORD_BYTES, Journal, is_disk_full
from embedps_server.log.kinds import DIGEST, EXPIRE, REGISTER, RETIRE, TERM
from embedps_server.log.recovery import recover
from embedps_server.log.reserve import Reserve
from embedps_server.log.restores import read_restored, write_restored
from embedps_server.log.snapshot import begin_snapshot
from embedps_server.machine.machine import Machine
from embedps_server.replication.history import History
from embedps_server.shard.captures import Captures
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.snapshot_writer import SnapshotWriter
from embedps_server.shard.snapshots import Snapshots
from embedps_server.shard.storage import Storage
from embedps_server.store.state import ShardState
from embedps_server.store.table import Table
from embedps_server.store.table_share import Home

_log = logging.getLogger("embedps")

# On a full disk, a snapshot is worth its writing if it frees this share of its own size, and this much.
_GAIN_SHARE, _LEAST_GAIN_BYTES = 8, 256 << 10


class FolderStorage(Storage):
    durable = True

    def __init__(
        self, config: ShardConfig, guarded: GuardedState, captures: Captures, machine: Machine
    ) -> None:
        self._config, self._guarded, self._captures, self._machine = config, guarded, captures, machine
        self.folder = folder = ShardFolder(machine.disk, config.folder)
        self._journal = journal = Journal(folder, config.durability == "fsync", machine)
        self._reserve = reserve = Reserve(folder)
        # From a refusal until an ordinary record fits again.
        self._disk_is_full = False
        # The second says whether room for a small record will show that `write_error` is over.
        self.write_error, self._only_small_refused = "", False
        self.snapshots = Snapshots(
            guarded,
            captures,
            machine.threads,
            partial(SnapshotWriter, folder, journal, reserve, captures, machine, self._snapshot_rarity),
            self._snapshot_rarity,
        )

    def _snapshot_rarity(self) -> int:
        """No trainer waits for one of several to recover, and a long journal may spare another a snapshot."""
        starts = self.history.starts
        return 2 if starts and starts[-1].replicas > 1 else 1

    @property
    def snapshots_taken(self) -> int:
        return self.snapshots.taken

    @property
    def problem(self) -> str:
        return self.write_error or self.snapshots.failure

    @property
    def lag(self) -> float:
        return self.snapshots.lag

    @property
    def history(self) -> History:
        return self._journal.history

    def recover(self, up_to: int | None = None) -> ShardState:
        config, folder = self._config, self.folder
        try:
            found = recover(folder, self._machine.random, up_to)
        except DataLoss as error:
            if folder.files(SNAPSHOT, JOURNAL):
                _log.error("shard %d cannot recover: %s", config.index, error)
            with contextlib.suppress(OSError):
                folder.remove_spares()
            raise
        state, home = found.state, found.state.home
        if (home.index, home.shards) != (config.index, config.shards):
            raise InvalidArgument(
                f"{config.folder} holds shard {home.index} of {home.shards}, "
                f"not {config.index} of {config.shards}. To change the number of shards, "
                f"start the cluster with {home.shards} and run psctl scale."
            )
        if state.epoch != config.epoch:
            raise InvalidArgument(f"{config.folder} holds a shard of epoch {state.epoch}, not {config.epoch}")
        self._journal.resume(found.end, found.history, found.bases)
        folder.remove_drafts()
        if replaced := folder.replaced_by(found.snapshot, found.snapshot_revision):
            # The process that wrote the snapshot may have died before its name was on disk.
            folder.disk.sync_path(folder.path)
            for path in replaced:
                folder.disk.remove(path)
        self._reserve.recount()
        self.snapshots.backlog, self.snapshots.peak_bytes = found.backlog, found.snapshot_bytes
        with contextlib.suppress(OSError):
            self._reserve.trim_to(state.stored_bytes)
            self._reserve.hold_for(state.stored_bytes)
        self.snapshots.after_shrinking(state, found.snapshot_bytes, disk_is_full=False)
        if found.outdated:
            self.snapshots.request()
        rows = sum(map(len, state.tables.values()))
        _log.info("shard %d recovered %d rows in %d tables", home.index, rows, len(state.tables))
        return state

    def start(self) -> None:
        self.snapshots.start()

    def wait_for_snapshot(self) -> None:
        self.snapshots.wait_for_writer()

    def begin_afresh(self, state: ShardState) -> None:
        self.wait_for_snapshot()
        with self._guarded.locked():
            self._guarded.check_open()
            self._reserve.making_way(partial(self._write_first_files, state))
            self._reserve.recount()
            self.snapshots.backlog = self.snapshots.peak_bytes = 0
            self.write_error = ""

    def _write_first_files(self, state: ShardState) -> None:
        folder, disk = self.folder, self.folder.disk
        self._journal.close()
        disk.make_folder(folder.path)
        folder.set_aside(self._machine.random)
        draft = folder.file(SNAPSHOT, 1).with_suffix(".tmp")
        try:
            self._journal.rotate()
            with closing(FrameWriter(disk, draft, disk.create(draft))) as writer:
                begin_snapshot(writer, 1, state, History())
            disk.sync_path(folder.file(JOURNAL, 1))
            disk.publish(draft, folder.file(SNAPSHOT, 1))
        except Exception:
            for path in (draft, folder.file(SNAPSHOT, 1), folder.file(JOURNAL, 1)):
                disk.remove(path)
            raise

    def check_present(self) -> None:
        try:
            self._journal.check_present()
        except DataLoss as error:
            self.write_error = str(error)
            raise

    def hold_room(self, state_bytes: int, for_call: bool = True) -> None:
        try:
            self._reserve.hold_for(state_bytes)
        except OSError as error:
            self.check_present()
            self._refuse(f"cannot hold room for a snapshot in {self._reserve.path}", error, for_call)

    def trim_room(self, state_bytes: int) -> None:
        with contextlib.suppress(OSError):
            self._reserve.trim_to(state_bytes)

    def drop_spares(self) -> bool:
        return self.folder.spares.trim_to(0)

    def append(self, kind: int, message: Any, data: Bytes = NO_DATA, must_fit: bool = False) -> None:
        self.append_frame(frame := Frame.of(kind, message.SerializeToString(), data), must_fit)
        try:
            if self._guarded.lead is not None:
                self._guarded.lead.appended(frame)
        except Exception as error:
            self._guarded.halt_after(error)

    def append_frame(self, frame: Frame, must_fit: bool) -> None:
        self.check_present()
        size = len(frame.message) + len(frame.data)
        is_small = frame.kind in (REGISTER, EXPIRE, TERM, DIGEST, RETIRE)
        try:
            if must_fit:
                self._reserve.making_way(partial(self._journal.append, frame), size)
            else:
                self._journal.append(frame)
                self._disk_is_full = False
        except OSError as error:
            what = f"cannot write {self.folder.file(JOURNAL, self._journal.number)}"
            self._refuse(what, error, is_small=is_small)
        # Room for a small record proves nothing if a call was refused.
        if not is_small or self._only_small_refused:
            self.write_error = ""
        self.snapshots.backlog += max(size, LEAST_RECORD_BYTES)

    def _refuse(self, what: str, error: OSError, is_problem: bool = True, is_small: bool = False) -> NoReturn:
        why = f"{what}: {error.strerror}"
        if is_problem:
            if not self.write_error:
                _log.error("refusing changes: %s", why)
            self._only_small_refused = is_small and (self._only_small_refused or not self.write_error)
            self.write_error = why
        state, self._disk_is_full = self._guarded.state, is_disk_full(error)
        made_room = self._disk_is_full and self.drop_spares()
        if self._disk_is_full and not made_room and state is not None and self.snapshots.idle:
            folder, size = self.folder, state.bytes
            gain = folder.bytes(JOURNAL) + max(folder.bytes(SNAPSHOT, RESTORE) - size, 0)
            if gain >= max(size // _GAIN_SHARE, _LEAST_GAIN_BYTES):
                self.snapshots.request()
        raise Unavailable(why) from error

    def sync(self) -> None:
        self._journal.sync()

    def flush(self) -> None:
        folder = self.folder
        try:
            for path in [*folder.files(JOURNAL), folder.path]:
                # One that is gone is in a snapshot.
                with contextlib.suppress(FileNotFoundError):
                    folder.disk.sync_path(path)
        except SyncFailed as error:
            self._machine.halt(f"{path}: {error.strerror}")

    def after_record(self, state: ShardState) -> None:
        self.snapshots.after_record(state)

    def after_shrinking(self, state: ShardState, size_before: int) -> None:
        self.snapshots.after_shrinking(state, size_before, self._disk_is_full)

    def keep_restored(self, change: Change, tables: Mapping[int, Table], progress: Progress) -> None:
        self.drop_spares()
        with ExitStack() as cleanup:
            with self._guarded.locked():
                self._guarded.check_open()
                capture = self._captures.begin(list(tables.values()), cleanup)
            write_restored(self.folder, change, capture.headers, self._captures.pieces(capture), progress)
        with self._guarded.locked():
            self._reserve.recount()
            self.snapshots.backlog += self.folder.disk.size(self.folder.file(RESTORE, change.revision))

    def kept_restored(self, change: Change, home: Home) -> dict[int, Table]:
        return read_restored(self.folder, change, home)

    def forget_restored(self, after_revision: int) -> None:
        for path in self.folder.restores_after(after_revision):
            self.folder.disk.remove(path)
            with self._guarded.locked():
                self._reserve.recount()

    def close(self, snapshot: bool) -> None:
        self.snapshots.wait_until_stopped()
        try:
            if snapshot and (self.snapshots.backlog or self._journal.loss):
                self._machine.threads.run(self.snapshots.take())
        except Exception as error:
            _log.error("no last snapshot in %s, so the journal stays: %r", self.folder.path, error)
        finally:
            self._journal.close()
