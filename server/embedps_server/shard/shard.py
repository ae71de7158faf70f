"""A shard that keeps its word: check and reserve, append, then apply. It knows nothing of the network."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from embedps._core.checks import whole_number
from embedps._core.errors import DataLoss, InvalidArgument, StorageUnavailable, Unavailable
from embedps._core.jit import Bytes
from embedps._core.limits import MAX_CALL_BYTES, MAX_HOTTEST
from embedps.v1 import shard_pb2
from embedps.v1.control_pb2 import Change, Work, WriteCheckpointRequest
from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.parts import Parts
from embedps_server.config import ShardConfig
from embedps_server.log import kinds
from embedps_server.log.journal import is_disk_full
from embedps_server.machine.machine import Machine
from embedps_server.rpc.access import denied
from embedps_server.rpc.hosting import Unanswered
from embedps_server.shard.captures import Captures
from embedps_server.shard.commits import Commits
from embedps_server.shard.expiry import Expiry
from embedps_server.shard.folder_storage import FolderStorage
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.newest_caller_lock import NewestCallerLock
from embedps_server.shard.room import Room
from embedps_server.shard.staging import Staging
from embedps_server.shard.storage import Storage
from embedps_server.store.calls import Clear
from embedps_server.store.row_call import Allocate, RowCall
from embedps_server.store.state import ShardState

# When the disk lags, large calls wait first, and small ones only if that is not enough.
_SMALL_CALL_BYTES, _LAG_FOR_SMALL_CALLS = 32 << 10, 1.5
_LONGEST_HOLD_SECONDS = 10.0
_STATUS_PATIENCE_SECONDS = 0.05


def _keeps_up(captures: Captures, storage: Storage, tolerated_lag: float) -> bool:
    return max(captures.lag, storage.lag) < tolerated_lag


class Shard:
    """Recovers from its folder, and then any thread may call it."""

    def __init__(self, config: ShardConfig, memory_budget: int, machine: Machine) -> None:
        self._config, self._machine = config, machine
        self._folder_lock = machine.disk.lock_folder(config.folder)
        try:
            self.guarded = guarded = GuardedState(machine)
            self._captures = captures = Captures(guarded, machine)
            durable = config.durability != "none"
            self.storage = storage = (
                FolderStorage(config, guarded, captures, machine) if durable else Storage()
            )
            self._room = Room(memory_budget, storage)
            self._parts = Parts(location_of(config.checkpoint_dir, config.folder, machine.disk))
            self._staging = staging = Staging(config, guarded, storage, self._room, self._parts, machine)
            self._expiry = expiry = Expiry(
                guarded, storage, partial(_keeps_up, captures, storage, 1.0), machine
            )
            self._commits = Commits(config, guarded, storage, staging, captures, expiry, machine)
            # Held through each of the coordinator's calls, and taken before the state's lock.
            self._control = NewestCallerLock()
            try:
                guarded.state = storage.recover()
            except DataLoss as error:
                guarded.lost = str(error)
            storage.start()
            expiry.start()
        except BaseException:
            machine.disk.close(self._folder_lock)
            raise

    def serve(
        self,
        kind: type[RowCall],
        request: Any,
        data: Bytes,
        reply: shard_pb2.Reply,
        allocate: Allocate,
        reply_limit: int = MAX_CALL_BYTES,
        may_change: bool = True,
    ) -> int:
        """Answer one call for rows, and return its number of ids. Nobody may write to `data` again."""
        if kind.changes:
            self._wait_for_disk(_LAG_FOR_SMALL_CALLS if len(data) <= _SMALL_CALL_BYTES else 1.0)
        guarded = self.guarded
        with guarded.locked():
            state = guarded.require()
            call = kind(state, request, data)
            if call.changes and not may_change:
                raise denied()
            if call.reply_bytes > reply_limit:
                raise InvalidArgument(
                    f"a reply of {call.reply_bytes:,} bytes is over the limit of {reply_limit:,}; "
                    "split the call, or use Chunked"
                )
            outcome = call.earlier_outcome()
            if call.changes and outcome is None:
                call.prepare(partial(self._room.claim, state, len(data)))
                shrinks = isinstance(call, Clear)
                finish = partial(self._finish, call, state.bytes if shrinks else 0)
                self._expiry.stamp(request.call, call.tables if kind.uses_rows else ())
                self.storage.append(kinds.OF_CALL[kind.method], request, data, must_fit=shrinks)
                try:
                    self._expiry.recorded(request.call, call.tables)
                    outcome = call.apply()
                    guarded.defer(finish)
                except Exception as error:
                    guarded.halt_after(error)
            try:
                call.reply(outcome, reply, allocate)
            except Exception as error:
                if outcome is None:
                    raise
                raise Unanswered(f"the call was applied, but its reply failed: {error!r}") from error
        try:
            # For repeats and reads too: they may have seen a record whose own call is still waiting here.
            self.storage.sync()
        except Exception as error:
            guarded.halt_after(error)
        return sum(map(len, call.ids))

    def _finish(self, call: RowCall, size_before: int) -> None:
        call.finish()
        if size_before:
            self.storage.after_shrinking(call.state, size_before)
        else:
            self.storage.after_record(call.state)

    def finish(self) -> None:
        """Do now what `serve` left for after the reply. Otherwise the state's next user does it first."""
        self.guarded.catch_up(patience=0)

    def _wait_for_disk(self, tolerated_lag: float) -> None:
        """Bounds the memory and the journal that a capture needs."""
        keeps_up = partial(_keeps_up, self._captures, self.storage, tolerated_lag)
        if not keeps_up():
            began = self._machine.clock.monotonic()
            if not self._machine.threads.wait(keeps_up, _LONGEST_HOLD_SECONDS):
                self._captures.abandon_lagging()
            self._captures.note_stall(began)

    def register(self, cluster: int) -> shard_pb2.RegisterReply:
        with self.guarded.locked():
            state = self._state_of(cluster)
            # Random, so that a shard that lost its state never gives out a number that is still in use.
            reply = shard_pb2.RegisterReply(session=self._machine.random.getrandbits(64))
            self.storage.append(kinds.REGISTER, reply, must_fit=True)
            try:
                state.sessions.register(reply.session)
                self.storage.after_record(state)
            except Exception as error:
                self.guarded.halt_after(error)
        self.storage.sync()
        return reply

    def check_room(self, request: shard_pb2.CheckRoomRequest) -> None:
        with self.guarded.locked():
            state = self._state_of(request.cluster)
            table = state.table(request.table, request.revision)
            leaving = min(request.leaving, len(table))
            size = len(table) - leaving + request.arriving
            table.check_size(size)
            growth = table.growth(size)
            self._room.check_memory(state, growth and growth + table.erasures.growth(leaving))

    def hottest(self, request: shard_pb2.HottestRequest) -> shard_pb2.HottestReply:
        count = whole_number(request.count, "count", 0, MAX_HOTTEST)
        with self.guarded.locked():
            state = self._state_of(request.cluster)
            if request.revision > state.revision:
                raise Unavailable(f"catalog revision {request.revision} has not arrived here yet")
            directory = state.table(request.table).directory
            slots, read_scores = directory.hottest(count), directory.policy.score_reader()
            ids, scores = directory.entries["id"][slots], read_scores(slots) if read_scores else 0 * slots
        self.storage.sync()
        return shard_pb2.HottestReply(ids=ids.tobytes(), scores=scores.clip(-(2**30)).astype("<i4").tobytes())

    def _state_of(self, cluster: int) -> ShardState:
        state = self.guarded.require()
        state.check_cluster(cluster)
        return state

    def stage(self, change: Change) -> Work:
        with self._control.held():
            return self._staging.stage(change)

    def commit(self, change: Change) -> Work:
        with self._control.held():
            return self._commits.commit(change)

    def write_checkpoint(self, request: WriteCheckpointRequest) -> Work:
        try:
            return self._write_parts(request)
        except StorageUnavailable as error:
            # They may share a disk.
            if not (error.__cause__ and is_disk_full(error.__cause__) and self.storage.drop_spares()):
                raise
        return self._write_parts(request)

    def _write_parts(self, request: WriteCheckpointRequest) -> Work:
        work, captures = Work(), self._captures
        if request.tables:
            with self._control.held(), ExitStack() as cleanup:
                with captures.timed_lock():
                    state = self._state_of(request.cluster)
                    self._expiry.record_time()
                    capture = captures.begin(list(map(state.table, request.tables)), cleanup)
                steps = self._parts.write(request.files, capture.headers, captures.pieces(capture), work)
                self._machine.threads.run(steps)
        return work

    def status(self, tables: Collection[int] = ()) -> shard_pb2.ShardStatus:
        """Of these tables, or of all. It does not wait for calls, so its numbers may be a call apart."""
        self.guarded.catch_up(_STATUS_PATIENCE_SECONDS)
        status = shard_pb2.ShardStatus(
            index=self._config.index,
            node=self._config.node,
            memory_budget=self._room.memory_budget,
            snapshots=self.storage.snapshots_taken,
            longest_stall=self._captures.longest_stall,
            write_error=self.storage.problem,
            checkpoint_bytes=self._parts.bytes_moved,
        )
        state = self.guarded.state
        if state is None:
            status.lost = self.guarded.lost
            return status
        status.cluster, status.revision = state.cluster, state.revision
        for key, table in state.tables.items():
            if key in tables or not tables:
                counters = vars(table.counters) | vars(table.read_counters)
                status.tables.add(info=table.info, rows=len(table), bytes=table.bytes, counters=counters)
        status.tables.extend(lost for key, lost in state.lost.items() if key in tables or not tables)
        return status

    def close(self, snapshot: bool = True) -> None:
        with self.guarded.locked():
            if snapshot:
                self._expiry.record_time()
            self.guarded.closed = True
            self._captures.abandon_all("the shard is stopping")
        self._machine.threads.wake()
        try:
            self.storage.close(snapshot)
        finally:
            self.guarded.state = None
            self._machine.disk.close(self._folder_lock)
