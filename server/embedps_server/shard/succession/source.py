"""A shard as a source: it gives heirs their pages, retires, and resumes."""

import contextlib
from typing import Any

import numpy as np

from embedps._core.errors import DataLoss, InvalidArgument, Unavailable
from embedps.v1.scaling_pb2 import BequeathRequest, Bequest, RetireRequest
from embedps.v1.storage_pb2 import Retirement
from embedps_server.config import MAX_SHARDS
from embedps_server.log.kinds import RETIRE
from embedps_server.machine.machine import Machine
from embedps_server.shard.expiry import Expiry
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.storage import Storage
from embedps_server.shard.succession.pace import Pace
from embedps_server.store.sessions import Session
from embedps_server.store.state import ShardState, check_same_epoch
from embedps_server.store.stored_sessions import stored_floors, stored_session
from embedps_server.store.succession import bequest, columns
from embedps_server.store.succession.bequest import Census, Page, Portion
from embedps_server.store.table import Table

# With a page's other sessions, it must fit a message.
_LARGEST_SESSION_BYTES = 8 << 20


class Source:
    def __init__(self, guarded: GuardedState, storage: Storage, expiry: Expiry, machine: Machine) -> None:
        self.pace = Pace(machine)
        self._guarded, self._storage, self._expiry, self._threads = guarded, storage, expiry, machine.threads
        # Several heirs read each. By state, retirement, table and part; the shard's lock guards it.
        self._censuses: dict[tuple[int, ...], Census] = {}
        self._resumed = 0

    def _state_of(self, cluster: int, epoch: int) -> ShardState:
        state = self._guarded.state_of(cluster)
        check_same_epoch(state.epoch, epoch)
        return state

    def retire(self, request: RetireRequest) -> None:
        with self._guarded.locked():
            self._guarded.require_lead()
            state = self._state_of(request.cluster, request.epoch)
            retirement = Retirement(number=request.number, holds=True)
            if request.number > max(state.retirement.number, self._resumed):
                self._expiry.record_time()
                self._storage.append(RETIRE, retirement, must_fit=True)
                self._take(state, retirement)
            elif state.retirement != retirement:
                raise Unavailable(f"retirement {request.number} was given up")
        # After a power loss it must not serve beside its heirs.
        self._storage.flush()

    def resume(self, number: int) -> None:
        """If that retirement comes only later, and to another process, the next Commit ends it."""
        with self._guarded.locked():
            state, self._resumed = self._guarded.state, max(self._resumed, number)
            if state is None or not state.retirement.holds or state.retirement.number > number:
                return
            self._guarded.require_lead()
            # Without its journal the shard goes on from memory, so that its rows can still be saved.
            with contextlib.suppress(DataLoss):
                self._storage.append(RETIRE, Retirement(number=number), must_fit=True)
            self._take(state, Retirement(number=number))
        self._storage.sync()
        self._threads.wake()

    def _take(self, state: ShardState, retirement: Retirement) -> None:
        state.retirement, self._censuses = retirement, {}
        self._expiry.restart_time()

    def bequeath(self, request: BequeathRequest) -> tuple[Bequest, list[Any]]:
        """With the pieces of its data. Only a primary's word counts, so it is confirmed like a read."""
        if not request.heir < request.heirs <= MAX_SHARDS:
            raise InvalidArgument(f"expected one of at most {MAX_SHARDS} heirs, got {request.heir}")
        reply, pieces = Bequest(is_last=True), []
        with self._guarded.locked():
            lead, state = self._guarded.require_lead(), self._checked_state(request)
            reply.process = state.process
            if request.part == BequeathRequest.SESSIONS:
                _add_sessions(state, request, reply)
            elif request.part == BequeathRequest.TOTALS:
                _add_totals(state, reply)
            else:
                table = state.table(request.table)
                types, page = self._page(state, table, request)
                reply.clock, reply.erasures = table.clock, table.erasures.total
                reply.count, reply.position, reply.is_last = len(page.columns["id"]), *page[1:]
                pieces = columns.as_pieces(types, page.columns)
        if request.pace > 0:
            self.pace.allow(request.pace * reply.count)
        self._storage.sync()
        lead.confirm(has_appended=False)
        return reply, pieces

    def _checked_state(self, request: BequeathRequest) -> ShardState:
        state = self._state_of(request.cluster, request.epoch)
        if (state.home.index, state.revision) != (request.shard, request.revision):
            raise Unavailable(f"this is shard {state.home.index}, at catalog revision {state.revision}")
        needs_retirement = request.retirement or request.part >= BequeathRequest.ORDER
        if needs_retirement and state.retirement != Retirement(number=request.retirement, holds=True):
            raise Unavailable(f"retirement {request.retirement} does not hold")
        if state.is_inheriting:
            state.check_serving()
        return state

    def _page(self, state: ShardState, table: Table, request: BequeathRequest) -> tuple[columns.Types, Page]:
        portion, part, position = Portion(table, request.heir, request.heirs), request.part, request.position
        if part == BequeathRequest.ERASURES:
            return columns.IDS, portion.erasures(position)
        if part == BequeathRequest.CHANGES:
            return columns.row_types(table.share), portion.changes(request.since, position)
        if part == BequeathRequest.NAMED_ROWS:
            return columns.row_types(table.share), portion.named_rows(np.frombuffer(request.ids, np.int64))
        is_order = part == BequeathRequest.ORDER
        if (key := (state.process, request.retirement, request.table, part)) not in self._censuses:
            self._censuses[key] = Census.of(table.directory if is_order else table.waiting.directory)
        if is_order:
            types = {**columns.order_types(table.share), **columns.RANK}
            return types, portion.order(self._censuses[key], position)
        return {**columns.WAITING, **columns.RANK}, portion.waiting(self._censuses[key], position)


def _add_sessions(state: ShardState, request: BequeathRequest, reply: Bequest) -> None:
    def falls_to_heir(entry: tuple[int, Any]) -> bool:
        return entry[0] % request.heirs == request.heir

    if not request.position:
        reply.retired_sessions = stored_floors(filter(falls_to_heir, state.sessions.dormant.items()))
    sessions, size = list(filter(falls_to_heir, state.sessions.active.items())), 0
    for id_, session in sessions[request.position :]:
        if size >= bequest.PAGE_BYTES:
            reply.is_last = False
            break
        if session.bytes > _LARGEST_SESSION_BYTES:
            session = Session(floor=max(session.outcomes) + 1)
        reply.sessions.append(stored_session(id_, session))
        size += 32 + session.bytes
    reply.position = request.position + len(reply.sessions)


def _add_totals(state: ShardState, reply: Bequest) -> None:
    for key, table in state.tables.items():
        totals = reply.totals[key]
        totals.clock, totals.sheltered = table.clock, table.directory.policy.progress.sheltered
        for name, count in vars(table.counters).items():
            setattr(totals.counters, name, count)
