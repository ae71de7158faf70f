"""What the coordinator asks of a shard. It knows nothing of the network."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from embedps._core.errors import Error, StorageUnavailable, Unavailable
from embedps.v1.control_pb2 import (
    Change,
    DigestReply,
    DigestRequest,
    RecallReply,
    Work,
    WriteCheckpointRequest,
)
from embedps.v1.scaling_pb2 import RetireRequest, SyncRequest
from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.parts import Parts
from embedps_server.config import ShardConfig
from embedps_server.log.journal import is_disk_full
from embedps_server.log.kinds import DIGEST
from embedps_server.machine.machine import Machine
from embedps_server.shard.captures import Captures
from embedps_server.shard.commits import Commits
from embedps_server.shard.digests import Digests
from embedps_server.shard.expiry import Expiry
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.newest_caller_lock import NewestCallerLock
from embedps_server.shard.room import Room
from embedps_server.shard.staging import Staging
from embedps_server.shard.storage import Storage
from embedps_server.shard.succession.source import Source
from embedps_server.store.state import check_same_epoch


class Control:
    def __init__(
        self,
        config: ShardConfig,
        guarded: GuardedState,
        storage: Storage,
        room: Room,
        captures: Captures,
        expiry: Expiry,
        machine: Machine,
    ) -> None:
        self._guarded, self._storage, self._captures, self._expiry = guarded, storage, captures, expiry
        self._threads, self._epoch = machine.threads, config.epoch
        self.source = Source(guarded, storage, expiry, machine)
        self.parts = Parts(location_of(config.checkpoint_dir, config.folder, machine.disk))
        self._staging = Staging(config, guarded, storage, room, self.parts, machine)
        self._commits = Commits(config, guarded, storage, self._staging, captures, expiry, machine)
        self.digests = Digests(captures, machine.threads)
        # Held through each of the coordinator's changes, and taken before the state's lock.
        self._lock = NewestCallerLock()
        self._tenure = 0

    def check_tenure(self, tenure: int) -> None:
        self._tenure = max(self._tenure, tenure)
        if tenure < self._tenure:
            raise Unavailable(f"a later coordinator is in charge: tenure {self._tenure}, and not {tenure}")

    @contextmanager
    def _as_primary(self) -> Iterator[None]:
        """Refusals wait for the backups too: those of a deposed primary may be wrong."""
        lead = None
        try:
            with self._lock.held():
                lead = self._guarded.require_lead()
                with self._guarded.locked():
                    if self._guarded.cloning:
                        raise Unavailable("the primary is still filling a clone that it began as a backup")
                yield
        except Error as error:
            if lead is not None and type(error) is not Unavailable:
                lead.confirm(has_appended=False)
            raise
        lead.confirm(has_appended=False)

    def stand_back(self) -> None:
        """Once its lead is over, before it takes another's records."""
        if self._lock.is_held:
            raise Unavailable("the replica is still ending a catalog change")
        self._staging.unstage()

    def stage(self, change: Change) -> Work:
        check_same_epoch(self._epoch, change.epoch)
        with self._as_primary():
            if not change.decided:
                self._guarded.require_lead().check_enough()
            return self._staging.stage(change)

    def commit(self, change: Change) -> Work:
        check_same_epoch(self._epoch, change.epoch)
        with self._as_primary():
            work = self._commits.commit(change)
            if change.resumed:
                self.source.resume(change.resumed)
            return work

    def retire(self, request: RetireRequest) -> Work:
        with self._as_primary():
            self.source.retire(request)
        return Work()

    def sync(self, _request: SyncRequest) -> Work:
        self._storage.flush()
        return Work()

    def write_checkpoint(self, request: WriteCheckpointRequest) -> Work:
        try:
            return self._write_parts(request)
        except StorageUnavailable as error:
            # They may share a disk.
            if not (error.__cause__ and is_disk_full(error.__cause__) and self._storage.drop_spares()):
                raise
        return self._write_parts(request)

    def _write_parts(self, request: WriteCheckpointRequest) -> Work:
        work, captures = Work(), self._captures
        if request.tables:
            with self._as_primary(), ExitStack() as cleanup:
                with captures.timed_lock():
                    state = self._guarded.state_of(request.cluster)
                    self._expiry.record_time()
                    capture = captures.begin(list(map(state.table, request.tables)), cleanup)
                self._threads.run(
                    self.parts.write(request.files, capture.headers, captures.pieces(capture), work)
                )
        return work

    def recall(self) -> RecallReply:
        with self._guarded.locked():
            self._guarded.check_open()
            reply, starts = RecallReply(tenure=self._tenure), self._storage.history.starts
            if (state := self._guarded.state) is not None:
                if state.is_inheriting:
                    state.check_serving()
                reply.latest.CopyFrom(state.last_change())
                reply.retirement, reply.is_retired = state.retirement.number, state.retirement.holds
                reply.replicas = starts[-1].replicas if starts else 0
            return reply

    def digest(self, request: DigestRequest) -> DigestReply:
        guarded = self._guarded
        if self.digests.get(request.id) is None and guarded.leads:
            with guarded.locked():
                # While it fills clones, the state is behind the journal.
                if self.digests.get(request.id) is None and guarded.leads and not guarded.cloning:
                    state = guarded.state_of(request.cluster)
                    self._storage.append(DIGEST, request)
                    self.digests.begin(request.id, max(self._storage.history.end, 1), state)
        return self.digests.get(request.id) or DigestReply()
