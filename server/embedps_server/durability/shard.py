"""A shard that keeps its word: check and reserve, append, then apply."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from embedps._errors import DataLoss, InvalidArgument, Unavailable
from embedps._jit import Bytes
from embedps._limits import MAX_CALL_BYTES
from embedps.v1 import shard_pb2
from embedps.v1.control_pb2 import Change, Work, WriteCheckpointRequest
from embedps_server.durability import disk
from embedps_server.durability.frames import COMMIT, REGISTER, Frame
from embedps_server.durability.journal import Journal, halt
from embedps_server.durability.locations import location_of
from embedps_server.durability.parts import Parts, load_kept
from embedps_server.durability.turns import Turns
from embedps_server.service.config import ShardConfig
from embedps_server.store.budget import MemoryBudget, staging_bytes
from embedps_server.store.calls import CALLS, Clear, Push
from embedps_server.store.row_call import Allocate, RowCall
from embedps_server.store.sessions import Outcome
from embedps_server.store.state import ShardState
from embedps_server.store.table import Table

T = TypeVar("T")

_log = logging.getLogger("embedps")
_JOURNALLED = {call.kind: call for call in CALLS if call.kind}


def _apply(call: RowCall) -> Outcome:
    outcome = call.apply()
    call.state.sessions.remember(call.request.call.ticket, outcome)
    return outcome


def _journalled(apply: Callable[[], T]) -> T:
    """Apply a record. If memory runs out halfway, only a replay gives the right state."""
    try:
        return apply()
    except Exception as error:
        _log.exception("a journalled record failed")
        halt(repr(error))


class Shard:
    """The state machine with its journal, its lock and its randomness."""

    def __init__(self, config: ShardConfig, memory_budget: int) -> None:
        self._config = config
        self._folder_lock = disk.lock_folder(config.folder)
        self.journal = Journal(config.folder, fsync=config.durability == "fsync")
        self._durable = config.durability != "none"
        self.parts = Parts(location_of(config.checkpoint_dir, config.folder), config.index, config.shards)
        self.budget = MemoryBudget(memory_budget)
        # Guards the state and the journal.
        self._lock = threading.Lock()
        # Held, before the other, through a step of a catalog change. Guards `_staged`.
        self._control = Turns()
        self._staged: tuple[int, dict[int, Table], Work] | None = None
        self._closed = False
        # The last call, if it has been applied only as far as its reply needed.
        self._unfinished: RowCall | None = None
        # None until the first table is created, and after a loss; `lost` then says why.
        self.state: ShardState | None = None
        self.lost = 'it restarted with durability "none"'
        try:
            if self._durable:
                self._recover()
        except BaseException:
            self.close(snapshot=False)
            raise

    def _recover(self) -> None:
        try:
            state = self.journal.recover(self._replay)
        except DataLoss as error:
            self.lost = str(error)
            if any(self._config.folder.iterdir()):
                _log.error("shard %d cannot recover: %s", self._config.index, error)
            return
        if (state.index, state.shards) != (self._config.index, self._config.shards):
            raise InvalidArgument(
                f"{self._config.folder} holds shard {state.index} of {state.shards}, "
                f"not {self._config.index} of {self._config.shards}. To change the number of shards, "
                "take a checkpoint, start a cluster on a new data folder, and restore."
            )
        self._adopt(state)
        rows = sum(map(len, state.tables.values()))
        _log.info("shard %d recovered %d rows in %d tables", state.index, rows, len(state.tables))

    def _adopt(self, state: ShardState) -> None:
        state.process = secrets.randbits(64)
        self.state = state

    def _replay(self, state: ShardState, frame: Frame) -> None:
        if frame.kind == REGISTER:
            state.sessions.register(shard_pb2.RegisterReply.FromString(frame.message).session)
        elif frame.kind == COMMIT:
            change = Change.FromString(frame.message)
            state.prepare(change, self._kept(change))()
            self._count_kept(change)
        else:
            kind = _JOURNALLED[frame.kind]
            call = kind(state, kind.request_type.FromString(frame.message), frame.data)
            call.prepare(lambda _size: None)
            _apply(call)
            call.finish()

    def _check_open(self) -> None:
        """A call can outlast `close`, and must not take the state's absence for a loss."""
        if self._closed:
            raise Unavailable("the shard is stopping")

    def _held(self) -> ShardState:
        self._check_open()
        if self.state is None:
            raise DataLoss(f"the shard has lost its rows: {self.lost}; restore the tables or drop them")
        return self.state

    def _append(self, kind: int, message: Any, *data: Bytes) -> None:
        if self._durable:
            self.journal.append(kind, message.SerializeToString(), *data)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """The lock, and a state that has every journalled call in it."""
        with self._lock:
            self._finish()
            yield

    def _finish(self) -> None:
        call, self._unfinished = self._unfinished, None
        if call is not None:
            _journalled(call.finish)
            # A push has used the pause after its reply for the optimizer.
            if not isinstance(call, Push):
                self.journal.release_pages()
            self.journal.snapshot_if_due(call.state, changed=isinstance(call, Clear))

    def finish(self) -> None:
        """Do now what `serve` left for after the reply. Otherwise the state's next user does it first."""
        if self._unfinished is not None:
            with self._lock:
                self._finish()

    def serve(
        self,
        kind: type[RowCall],
        request: Any,
        data: Bytes,
        reply: shard_pb2.Reply,
        allocate: Allocate,
        reply_limit: int = MAX_CALL_BYTES,
    ) -> int:
        """Answer one call for rows, and return its number of ids. Nobody may write to `data` again."""
        with self._exclusive():
            state = self._held()
            call = kind(state, request, data)
            if call.reply_bytes > reply_limit:
                raise InvalidArgument(
                    f"a reply of {call.reply_bytes:,} bytes is over the limit of {reply_limit:,}; "
                    "split the call, or use Chunked"
                )
            outcome = None
            if call.changes:
                outcome = state.sessions.recall(request.call.ticket)
                if outcome is not None:
                    call.check_repeat(outcome)
                else:
                    call.prepare(lambda size: self.budget.spend(state, size))
                    self._append(kind.kind, request, data)
                    outcome = _journalled(lambda: _apply(call))
                    self._unfinished = call
            call.reply(outcome, reply, allocate)
            return sum(map(len, call.ids))

    def register(self, cluster: int) -> shard_pb2.RegisterReply:
        with self._exclusive():
            state = self._held()
            state.check_cluster(cluster)
            # Random, so that a shard that lost its state never gives out a number that is still in use.
            reply = shard_pb2.RegisterReply(session=secrets.randbits(64))
            self._append(REGISTER, reply)
            state.sessions.register(reply.session)
            self.journal.snapshot_if_due(state)
            return reply

    def stage(self, change: Change) -> Work:
        with self._control.take():
            if self._staged is not None and self._staged[0] == change.id:
                return self._staged[2]
            self._staged = None
            state = self.state or self._state_after_loss(change)
            self._check_change(state, change, change.revision - 1)
            if state is self.state:
                with self._exclusive():
                    self.journal.check_present()

            def afford(size: int) -> None:
                self.budget.check(state, size)

            afford(staging_bytes(state, change))
            tables, work = self.parts.load(change, afford)
            with self._exclusive():
                self._check_open()
                if self.state is None:
                    if self._durable:
                        self.journal.start(state)
                    self._adopt(state)
            self._keep(change, tables)
            self._staged = (change.id, tables, work)
            return work

    def _state_after_loss(self, change: Change) -> ShardState:
        """No rows, and every table marked as lost."""
        repairs = change.HasField("restore") or len(change.tables) < len(change.before)
        if change.before and self._durable and not repairs:
            # The operator may yet put the folder back.
            self._held()
        lost = {info.incarnation: shard_pb2.TableStatus(info=info, lost=self.lost) for info in change.before}
        return ShardState(
            change.cluster, self._config.index, self._config.shards, change.revision - 1, lost=lost
        )

    def _check_change(self, state: ShardState, change: Change, revision: int) -> None:
        if (state.cluster, state.shards, state.revision) != (change.cluster, change.shards, revision):
            raise DataLoss(
                f"{self._config.folder} is at revision {state.revision} of cluster {state.cluster:016x}, "
                f"but the coordinator expects revision {revision} of {change.cluster:016x}"
            )

    def commit(self, change: Change) -> Work:
        with self._control.take():
            state = self.state
            self._check_open()
            if state is None:
                return Work()
            if state.cluster == change.cluster and state.revision < change.revision:
                try:
                    self._commit(state, change)
                except DataLoss as error:
                    _log.error("shard %d has lost its state: %s", state.index, error)
                    with self._exclusive():
                        self.state, self.lost = None, str(error)
                    return Work()
            self._check_change(state, change, change.revision)
            self._staged = None
            self.journal.remove_restores(lambda revision: revision > change.revision)
            return Work()

    def _commit(self, state: ShardState, change: Change) -> None:
        self._check_change(state, change, change.revision - 1)
        restored = self._restored(change)
        with self._exclusive():
            self._check_open()
            install = state.prepare(change, restored)
            self._append(COMMIT, change)
            _journalled(install)
            self.budget.forget()
            if self._durable:
                self._count_kept(change)
                self.journal.snapshot_if_due(state, changed=True)

    def _restored(self, change: Change) -> dict[int, Table]:
        if self._staged is not None and self._staged[0] == change.id:
            return self._staged[1]
        try:
            return self._kept(change)
        except DataLoss:
            # A late call about an earlier change undid the staging. The checkpoint is still there.
            tables, _ = self.parts.load(change, lambda _size: None)
            self._keep(change, tables)
            return tables

    def _keep(self, change: Change, tables: dict[int, Table]) -> None:
        if tables and self._durable:
            self.parts.keep(self.journal.restore_path(change.revision), change, tables)

    def _kept(self, change: Change) -> dict[int, Table]:
        return (
            load_kept(self.journal.restore_path(change.revision), change) if change.restore.positions else {}
        )

    def _count_kept(self, change: Change) -> None:
        if change.restore.positions:
            self.journal.count(self.journal.restore_path(change.revision).stat().st_size)

    def write_checkpoint(self, request: WriteCheckpointRequest) -> Work:
        if not request.tables:
            return Work()
        with self._control.take(), self.parts.writing(request.files) as draft, self._exclusive():
            state = self._held()
            state.check_cluster(request.cluster)
            return draft([state.table(incarnation) for incarnation in request.tables])

    def close(self, snapshot: bool = True) -> None:
        with self._exclusive():
            self._closed = True
            if snapshot and self.state is not None:
                self.journal.snapshot(self.state)
            self.journal.close()
            self.state = None
            os.close(self._folder_lock)
