"""A shard that keeps its word: check and reserve, append, then apply. It knows nothing of the network."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from embedps._core.checks import whole_number
from embedps._core.errors import DataLoss, Error, InvalidArgument, Unavailable
from embedps._core.jit import Bytes
from embedps._core.limits import MAX_CALL_BYTES, MAX_HOTTEST
from embedps.v1 import shard_pb2
from embedps_server.config import ShardConfig
from embedps_server.log import kinds
from embedps_server.machine.machine import Machine
from embedps_server.rpc.access import denied
from embedps_server.rpc.hosting import Unanswered
from embedps_server.shard.captures import Captures
from embedps_server.shard.control import Control
from embedps_server.shard.expiry import Expiry
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.lead import Lead
from embedps_server.shard.replica.storage import ReplicaStorage
from embedps_server.shard.room import Room
from embedps_server.shard.storage import Storage
from embedps_server.store.calls import Clear
from embedps_server.store.row_call import Allocate, RowCall
from embedps_server.store.sessions import Outcome
from embedps_server.store.state import ShardState
from embedps_server.store.stored_sessions import OF_CALL

# When the disk lags, large calls wait first, and small ones only if that is not enough.
_SMALL_CALL_BYTES, _LAG_FOR_SMALL_CALLS = 32 << 10, 1.5
_LONGEST_HOLD_SECONDS = 10.0
_STATUS_PATIENCE_SECONDS = 0.05


def _keeps_up(captures: Captures, storage: Storage, tolerated_lag: float) -> bool:
    return max(captures.lag, storage.lag) < tolerated_lag


def _confirm_refusal(lead: Lead, error: Error) -> None:
    """That of a deposed primary may be wrong."""
    if not isinstance(error, Unavailable):
        lead.confirm(has_appended=False)


def _storage_for(config: ShardConfig, guarded: GuardedState, captures: Captures, machine: Machine) -> Storage:
    return Storage() if config.durability == "none" else ReplicaStorage(config, guarded, captures, machine)


class Shard:
    """Recovers from its folder, and then any thread may call it."""

    def __init__(self, config: ShardConfig, memory_budget: int, machine: Machine) -> None:
        self._config, self._machine = config, machine
        self._folder_lock = machine.disk.lock_folder(config.folder)
        try:
            self.guarded = guarded = GuardedState(machine)
            self.captures = captures = Captures(guarded, machine)
            self.storage = storage = _storage_for(config, guarded, captures, machine)
            self.room = Room(memory_budget, storage)
            self.expiry = expiry = Expiry(
                guarded, storage, partial(_keeps_up, captures, storage, 1.0), machine
            )
            self.control = Control(config, guarded, storage, self.room, captures, expiry, machine)
            self._pace = self.control.source.pace
            try:
                guarded.state = storage.recover()
            except DataLoss as error:
                guarded.lost = str(error)
            # After a term, another replica may have taken over, and only the catalog knows.
            if config.replicas == 1 and not storage.history.starts:
                guarded.lead = Lead()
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
        guarded, has_appended = self.guarded, False
        lead = guarded.require_lead()
        if kind.changes:
            self.wait_for_disk(len(data))
            lead.before_change()
        try:
            with guarded.locked():
                lead, state = guarded.require_lead(), guarded.require()
                call = kind(state, request, data)
                if call.changes and not may_change:
                    raise denied()
                if call.reply_bytes > reply_limit:
                    raise InvalidArgument(
                        f"a reply of {call.reply_bytes:,} bytes is over the limit of {reply_limit:,}; "
                        "split the call, or use Chunked"
                    )
                outcome = call.earlier_outcome()
                if outcome is None:
                    state.check_serving()
                if has_appended := call.changes and outcome is None:
                    lead.check_enough()
                    outcome = self._apply(call, data)
                try:
                    call.reply(outcome, reply, allocate)
                except Exception as error:
                    if outcome is None:
                        raise
                    raise Unanswered(f"the call was applied, but its reply failed: {error!r}") from error
        except Error as error:
            _confirm_refusal(lead, error)
            raise
        try:
            # For repeats and reads too: they may have seen a record whose own call is still waiting here.
            self.storage.sync()
        except Exception as error:
            guarded.halt_after(error)
        try:
            lead.confirm(has_appended, is_change=outcome is not None)
        except MemoryError as error:
            raise Unanswered(f"the call is not confirmed: {error!r}") from error
        ids = sum(map(len, call.ids))
        if self._pace.is_on and has_appended:
            self._pace.spend(ids)
        return ids

    def _apply(self, call: RowCall, data: Bytes) -> Outcome:
        request, shrinks = call.request, isinstance(call, Clear)
        call.prepare(partial(self.room.claim, call.state, len(data)))
        finish = partial(self._finish, call, call.state.bytes if shrinks else 0)
        self.expiry.stamp(request.call, call.tables if call.uses_rows else ())
        self.storage.append(OF_CALL[call.method], request, data, must_fit=shrinks)
        try:
            self.expiry.recorded(request.call, call.tables)
            outcome = call.apply()
            self.guarded.defer(finish)
        except Exception as error:
            self.guarded.halt_after(error)
        return outcome

    def _finish(self, call: RowCall, size_before: int) -> None:
        call.finish()
        if size_before:
            self.storage.after_shrinking(call.state, size_before)
        else:
            self.storage.after_record(call.state)

    def finish(self) -> None:
        """Do now what `serve` left for after the reply. Otherwise the state's next user does it first."""
        self.guarded.catch_up(patience=0)

    def wait_for_disk(self, record_bytes: int) -> None:
        """Bounds the memory and the journal that a capture needs."""
        tolerated_lag = _LAG_FOR_SMALL_CALLS if record_bytes <= _SMALL_CALL_BYTES else 1.0
        keeps_up = partial(_keeps_up, self.captures, self.storage, tolerated_lag)
        if not keeps_up():
            began = self._machine.clock.monotonic()
            if not self._machine.threads.wait(keeps_up, _LONGEST_HOLD_SECONDS):
                self.captures.abandon_lagging()
            self.captures.note_stall(began)

    @contextmanager
    def _confirmed(self, cluster: int, epoch: int, appends: bool = False) -> Iterator[ShardState]:
        """The lock, for a client's call that is no `RowCall`."""
        lead = self.guarded.require_lead()
        try:
            with self.guarded.locked():
                lead = self.guarded.require_lead()
                state = self.guarded.state_of(cluster)
                state.check_epoch(epoch)
                state.check_serving()
                yield state
        except Error as error:
            _confirm_refusal(lead, error)
            raise
        self.storage.sync()
        lead.confirm(appends)

    def register(self, cluster: int, epoch: int = 0) -> shard_pb2.RegisterReply:
        with self._confirmed(cluster, epoch, appends=True) as state:
            # Random, so that a shard that lost its state never gives out a number that is still in use.
            reply = shard_pb2.RegisterReply(session=self._machine.random.getrandbits(64))
            self.storage.append(kinds.REGISTER, reply, must_fit=True)
            try:
                state.sessions.register(reply.session)
                self.storage.after_record(state)
            except Exception as error:
                self.guarded.halt_after(error)
        return reply

    def settle(self, request: shard_pb2.SettleRequest) -> shard_pb2.SettleReply:
        with self._confirmed(request.cluster, request.epoch) as state:
            if (heir := request.ticket.session % state.home.shards) != state.home.index:
                raise InvalidArgument(f"ticket: expected a session that falls to this shard, not to {heir}")
            outcome = state.sessions.recall(request.ticket)
        if outcome is None:
            return shard_pb2.SettleReply()
        return shard_pb2.SettleReply(applied=True, numbers=outcome.numbers, evicted=outcome.evicted.tobytes())

    def check_room(self, request: shard_pb2.CheckRoomRequest) -> None:
        with self._confirmed(request.cluster, request.epoch) as state:
            table = state.table(request.table, request.revision)
            leaving = min(request.leaving, len(table))
            size = len(table) - leaving + request.arriving
            table.check_size(size)
            growth = table.growth(size)
            self.room.check_memory(state, growth and growth + table.erasures.growth(leaving))

    def hottest(self, request: shard_pb2.HottestRequest) -> shard_pb2.HottestReply:
        count = whole_number(request.count, "count", 0, MAX_HOTTEST)
        with self._confirmed(request.cluster, request.epoch) as state:
            if request.revision > state.revision:
                raise Unavailable(f"catalog revision {request.revision} has not arrived here yet")
            directory = state.table(request.table).directory
            slots, read_scores = directory.hottest(count), directory.policy.score_reader()
            ids, scores = directory.entries["id"][slots], read_scores(slots) if read_scores else 0 * slots
        return shard_pb2.HottestReply(ids=ids.tobytes(), scores=scores.clip(-(2**30)).astype("<i4").tobytes())

    def status(self, tables: Collection[int] = ()) -> shard_pb2.ShardStatus:
        """Of these tables, or of all. It does not wait for calls, so its numbers may be a call apart."""
        self.guarded.catch_up(_STATUS_PATIENCE_SECONDS)
        status = shard_pb2.ShardStatus(
            index=self._config.index,
            node=self._config.node,
            replica=self._config.replica,
            epoch=self._config.epoch,
            folder=str(self._config.folder),
            memory_budget=self.room.memory_budget,
            snapshots=self.storage.snapshots_taken,
            longest_stall=self.captures.longest_stall,
            write_error=self.storage.problem,
            checkpoint_bytes=self.control.parts.bytes_moved,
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

    def free_room(self) -> tuple[int, int]:
        """Bytes of memory, and of disk."""
        return self._machine.free_memory(), self._machine.disk.free(self._config.folder)

    def drop_state(self, why: str) -> None:
        """Until another is put in its place."""
        with self.guarded.locked():
            self.captures.abandon_all(why)
            self.guarded.state, self.guarded.lost = None, why
        self.storage.wait_for_snapshot()
        self._machine.threads.wait(lambda: not self.guarded.cloning)

    def close(self, snapshot: bool = True, then: Callable[[], None] | None = None) -> None:
        """`then` runs while the folder is still locked."""
        with self.guarded.locked():
            if snapshot:
                self.expiry.record_time()
            self.guarded.closed = True
            self.captures.abandon_all("the shard is stopping")
        self._machine.threads.wake()
        try:
            self.storage.close(snapshot)
            if then is not None:
                then()
        finally:
            self.guarded.state = None
            self._machine.disk.close(self._folder_lock)
