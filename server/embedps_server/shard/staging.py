"""Preparing a catalog change on a shard. This is the step that may refuse, and a refusal leaves no trace."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from embedps._core.errors import DataLoss, StorageUnavailable, Unavailable
from embedps.v1.control_pb2 import Change, Work
from embedps_server.checkpoint.parts import Parts
from embedps_server.config import ShardConfig
from embedps_server.machine.machine import Machine
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.room import Room
from embedps_server.shard.storage import Storage
from embedps_server.store.catalog_change import CatalogChange
from embedps_server.store.state import ShardState
from embedps_server.store.table import Table

_log = logging.getLogger("embedps")


class _Staged(NamedTuple):
    prepared: CatalogChange
    work: Work


def check_revision(config: ShardConfig, state: ShardState, change: Change, revision: int) -> None:
    if (state.cluster, state.home.shards, state.revision) != (change.cluster, change.shards, revision):
        raise DataLoss(
            f"{config.folder} is at revision {state.revision} of cluster {state.cluster:016x}, "
            f"but the coordinator expects revision {revision} of {change.cluster:016x}"
        )


class Staging:
    """One method runs at a time. They take the shard's lock only briefly, so calls go on meanwhile."""

    def __init__(
        self,
        config: ShardConfig,
        guarded: GuardedState,
        storage: Storage,
        room: Room,
        parts: Parts,
        machine: Machine,
    ) -> None:
        self._config, self._guarded, self._storage, self._room = config, guarded, storage, room
        self._parts, self._random = parts, machine.random
        self._staged: _Staged | None = None

    def prepared(self, change: Change) -> CatalogChange | None:
        staged = self._staged
        return staged.prepared if staged is not None and staged.prepared.change.id == change.id else None

    def stage(self, request: Change) -> Work:
        guarded = self._guarded
        guarded.check_open()
        if self._staged is not None and self.prepared(request):
            return self._staged.work
        if request.decided and (guarded.state is None or guarded.state.revision >= request.revision):
            return Work()
        state = guarded.state or self._state_after_loss(request)
        check_revision(self._config, state, request, request.revision - 1)
        self.unstage()
        try:
            self._staged = (
                self._stage_decided(state, request) if request.decided else self._stage(state, request)
            )
        except Exception:
            self._give_back_room()
            raise
        return self._staged.work

    def _stage(self, state: ShardState, request: Change) -> _Staged:
        guarded, room, change = self._guarded, self._room, _as_journalled(request)
        if state is guarded.state:
            with guarded.locked():
                self._storage.check_present()
        for info in change.tables:
            key = change.copies.get(info.incarnation, info.incarnation)
            if info.revision == change.revision and key in state.lost and key not in change.restore.positions:
                state.table(key)  # Raises: a lost table is neither altered nor cloned.
        restored, work = self._parts.load(change, state.home, lambda size: room.check_memory(state, size))
        with guarded.locked():
            guarded.check_open()
            prepared = CatalogChange(state, change, restored)
            # What fitted, fits: restored rows have passed already, by the least that they could take.
            room.check_memory(state, 0 if restored else prepared.growth())
        if state is guarded.state:
            self._keep(change, restored)
            self._hold_room(prepared)
        elif not (request.before and self._storage.durable):
            self.adopt(prepared)
            self._hold_room(prepared)
        # Otherwise damaged files stay where they are until the commit, since they may yet be mended.
        return _Staged(prepared, work)

    def adopt(self, prepared: CatalogChange) -> None:
        """On a shard that has no state, begin with the one that this change was prepared on."""
        self._storage.begin_afresh(prepared.state)
        self._guarded.state = prepared.state
        try:
            self._keep(prepared.change, prepared.restored)
        except Exception:
            self.unstage()
            raise

    def _hold_room(self, prepared: CatalogChange) -> None:
        state, restored = prepared.state, prepared.restored
        with self._guarded.locked():
            self._guarded.check_open()
            self._room.stage(growth := prepared.growth())
            replaced = sum(state.tables[key].bytes for key in restored if key in state.tables)
            try:
                if growth:
                    self._storage.hold_room(state.stored_bytes + max(growth - replaced, 0), for_call=False)
            except Unavailable as error:
                # Not to be asked again at once, which would load the rows again.
                raise (StorageUnavailable(str(error)) if restored else error) from None

    def _stage_decided(self, state: ShardState, request: Change) -> _Staged:
        """The staging was lost, to a restart or to a late call about an earlier change."""
        change = _as_journalled(request)
        try:
            restored = self._storage.kept_restored(change, state.home)
        except DataLoss:
            try:
                restored, _ = self._parts.load(change, state.home, lambda _size: None, decided=True)
                self._keep(change, restored)
            except DataLoss as error:
                _log.error("shard %d cannot finish a restore: %s", self._config.index, error)
                restored = {}
                change.unreadable.update(dict.fromkeys(change.restore.positions, str(error)))
        with self._guarded.locked():
            prepared = CatalogChange.decided(state, change, restored)
            self._room.stage(prepared.growth())
        return _Staged(prepared, Work())

    def _keep(self, change: Change, restored: Mapping[int, Table]) -> None:
        if restored:
            try:
                self._storage.keep_restored(change, restored, self._parts.count_bytes)
            except OSError as error:
                raise StorageUnavailable(
                    f"cannot keep restored rows in {self._config.folder}: {error}"
                ) from error

    def unstage(self) -> None:
        if self._staged is not None:
            self._staged = None
            self._give_back_room()

    def _give_back_room(self) -> None:
        with self._guarded.locked():
            self._room.stage(0)
            if self._guarded.state is not None and not self._guarded.closed:
                self._storage.trim_room(self._guarded.state.stored_bytes)

    def _state_after_loss(self, change: Change) -> ShardState:
        """No rows, and every table marked as lost."""
        repairs = change.HasField("restore") or len(change.tables) < len(change.before)
        if change.before and self._storage.durable and not repairs:
            # The operator may yet put the folder back.
            self._guarded.require()
        before = Change(
            cluster=change.cluster,
            shards=self._config.shards,
            epoch=self._config.epoch,
            revision=change.revision - 1,
            tables=change.before,
        )
        return ShardState.after_loss(before, self._config.index, self._guarded.lost, self._random)


def _as_journalled(request: Change) -> Change:
    change = Change()
    change.CopyFrom(request)
    for field in ("before", "decided", "unreadable", "resumed"):
        change.ClearField(field)
    return change
