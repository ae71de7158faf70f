"""Applies on a backup the records that it has appended."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import BinaryIO

from embedps._core.errors import Unavailable
from embedps.v1.control_pb2 import Change, DigestRequest
from embedps.v1.shard_pb2 import Call
from embedps_server.log import kinds
from embedps_server.log.frames import Frame
from embedps_server.log.recovery import replay
from embedps_server.machine.threads import Steps, Threads
from embedps_server.shard.replica.storage import ReplicaStorage
from embedps_server.shard.shard import Shard
from embedps_server.store.calls import CALLS
from embedps_server.store.capture import Abandoned, Capture
from embedps_server.store.catalog_change import CatalogChange
from embedps_server.store.state import ShardState
from embedps_server.store.stored_sessions import METHOD_OF, OF_CALL

MAY_SHRINK = (kinds.COMMIT, OF_CALL["Clear"])
# The primary has filled its own clones by then, and has waited for about as long as it will.
_CLONE_SECONDS = 3.0


def _needs_clones(frame: Frame, state: ShardState) -> bool:
    """Whether a record cannot be applied while the change before it is still filling them."""
    if frame.kind in (kinds.REGISTER, kinds.TERM, kinds.RETIRE):
        return False
    if frame.kind in (kinds.COMMIT, kinds.DIGEST, kinds.INHERIT):
        return True
    if frame.kind == kinds.EXPIRE:
        call = Call.FromString(frame.message)
    else:
        call = CALLS[METHOD_OF[frame.kind]].request_type.FromString(frame.message).call
    return not state.tables.keys() >= set(call.tables)


class Applier:
    def __init__(self, shard: Shard, storage: ReplicaStorage, threads: Threads) -> None:
        self._shard, self._guarded, self._storage, self._threads = shard, shard.guarded, storage, threads

    def wait_until_ready(self, frames: Sequence[Frame]) -> None:
        """Before they are appended. No lock."""
        guarded = self._guarded
        # The last ones may yet begin a clone.
        with guarded.locked():
            state = guarded.require()
            must_wait = guarded.cloning and any(_needs_clones(frame, state) for frame in frames)
        if must_wait and not self._threads.wait(lambda: not guarded.cloning, _CLONE_SECONDS):
            raise Unavailable("the replica is still filling a clone")

    def apply(self, state: ShardState, frames: Sequence[Frame], first: int, restore: BinaryIO | None) -> None:
        """Under the lock. It closes `restore`, the file that the first record needs."""
        storage = self._storage
        for position, frame in enumerate(frames):
            if (
                frame.kind == kinds.COMMIT
                and (change := Change.FromString(frame.message)).copies
                and not any(_needs_clones(later, state) for later in frames[position + 1 :])
            ):
                self._begin_clones(CatalogChange.decided(state, change, {}))
                continue
            size_before = state.bytes if frame.kind in MAY_SHRINK else 0
            replay(storage.folder, state, frame, restore)
            if frame.kind == kinds.DIGEST:
                id_ = DigestRequest.FromString(frame.message).id
                self._shard.control.digests.begin(id_, first + position, state)
            if size_before:
                storage.after_shrinking(state, size_before)
        if restore is not None:
            restore.close()
        storage.after_record(state)

    def _begin_clones(self, prepared: CatalogChange) -> None:
        """As on the primary, records for the other tables go on meanwhile."""
        cleanup = ExitStack()
        capture = self._shard.captures.begin(prepared.sources, cleanup, expendable=False)
        self._guarded.cloning = True
        prepared.apply(capture)
        self._threads.start("clone", self._fill(prepared, capture, cleanup))

    def _fill(self, prepared: CatalogChange, capture: Capture, cleanup: ExitStack) -> Steps:
        guarded, captures = self._guarded, self._shard.captures
        with cleanup:
            try:
                for piece in captures.pieces(capture):
                    prepared.fill(piece)
                    yield None
                prepared.finish_clones()
                with captures.timed_lock():
                    prepared.complete()
                    self._shard.expiry.watch_tables()
                    guarded.cloning = False
            except Exception as error:
                if guarded.state is None and isinstance(error, Abandoned):
                    guarded.cloning = False
                elif not guarded.closed:
                    guarded.halt_after(error)
