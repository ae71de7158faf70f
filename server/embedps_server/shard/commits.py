"""Applying a catalog change that has been decided, and so may not be refused."""

import contextlib
import logging
from contextlib import ExitStack

from embedps._core.errors import DataLoss, NotFound
from embedps.v1.control_pb2 import Change, Work
from embedps_server.config import ShardConfig
from embedps_server.log.kinds import COMMIT
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Steps
from embedps_server.shard.captures import Captures
from embedps_server.shard.expiry import Expiry
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.staging import Staging, check_revision
from embedps_server.shard.storage import Storage
from embedps_server.store.catalog_change import CatalogChange
from embedps_server.store.state import ShardState

_log = logging.getLogger("embedps")


class Commits:
    """One runs at a time, and never beside a staging. Calls go on while it fills clones."""

    def __init__(
        self,
        config: ShardConfig,
        guarded: GuardedState,
        storage: Storage,
        staging: Staging,
        captures: Captures,
        expiry: Expiry,
        machine: Machine,
    ) -> None:
        self._config, self._guarded, self._storage, self._staging = config, guarded, storage, staging
        self._captures, self._expiry, self._threads = captures, expiry, machine.threads

    def commit(self, change: Change) -> Work:
        state, prepared = self._guarded.state, self._staging.prepared(change)
        self._guarded.check_open()
        if state is None:
            if prepared is None:
                return Work()
            self._staging.adopt(prepared)
            state = prepared.state
        has_terms = self._storage.history.starts
        if state.cluster == change.cluster and state.revision < change.revision - 1 and has_terms:
            self._leap(state, change)
        if state.cluster == change.cluster and state.revision < change.revision:
            try:
                check_revision(self._config, state, change, change.revision - 1)
            except DataLoss as error:
                self._lose_state(error)
                return Work()
            if prepared is None:
                raise NotFound(f"change {change.id:016x} of revision {change.revision} is not staged here")
            self._threads.run(self._apply(state, prepared))
        check_revision(self._config, state, change, change.revision)
        if state.change not in (0, change.id):
            raise DataLoss(
                f"{self._config.folder} has change {state.change:016x} as revision {state.revision}, "
                f"but the coordinator expects {change.id:016x}"
            )
        with contextlib.suppress(OSError):
            self._storage.forget_restored(after_revision=change.revision)
        self._staging.unstage()
        return Work()

    def _leap(self, state: ShardState, latest: Change) -> None:
        """A replica that an operator promoted has missed changes. It keeps the tables that it has rows of."""
        change = Change(
            cluster=latest.cluster,
            shards=latest.shards,
            revision=latest.revision,
            id=latest.id,
            epoch=latest.epoch,
            tables=latest.tables,
        )
        for info in latest.tables:
            table = state.tables.get(info.incarnation)
            if table is None or table.info.restores != info.restores:
                change.unreadable[info.incarnation] = "a replica that did not have it was promoted"
        self._staging.unstage()
        with self._guarded.locked():
            prepared = CatalogChange.decided(state, change, {})
        self._threads.run(self._apply(state, prepared))

    def _lose_state(self, error: DataLoss) -> None:
        """It has missed changes that the catalog no longer describes."""
        _log.error("shard %d has lost its state: %s", self._config.index, error)
        self._staging.unstage()
        with self._guarded.locked():
            self._captures.abandon_all("the shard has lost its state")
            self._guarded.state, self._guarded.lost = None, str(error)

    def _apply(self, state: ShardState, prepared: CatalogChange) -> Steps:
        guarded, captures, journalled = self._guarded, self._captures, False
        with ExitStack() as cleanup:
            try:
                with captures.timed_lock() if prepared.sources else guarded.locked():
                    guarded.check_open()
                    self._expiry.record_time()
                    capture = captures.begin(prepared.sources, cleanup, expendable=False)
                    # Without its journal the shard goes on from memory, so that its rows can still be saved.
                    with contextlib.suppress(DataLoss):
                        self._storage.append(COMMIT, prepared.change, must_fit=True)
                    journalled = True
                    self._storage.sync()
                    try:
                        size_before, guarded.cloning = state.bytes, True
                        prepared.apply(capture)
                        if not capture.headers:
                            self._complete(state, prepared, size_before)
                            return
                    except Exception as error:
                        # Before the lock lets a call at half of it.
                        guarded.halt_after(error)
                for piece in captures.pieces(capture):
                    prepared.fill(piece)
                    yield None
                prepared.finish_clones()
                with captures.timed_lock():
                    self._complete(state, prepared, 0)
            except Exception as error:
                if journalled and not guarded.closed:
                    guarded.halt_after(error)
                raise

    def _complete(self, state: ShardState, prepared: CatalogChange, size_before: int) -> None:
        prepared.complete()
        self._expiry.watch_tables()
        self._guarded.cloning = False
        self._storage.after_shrinking(state, size_before)
