"""One call on several shards at once, to its end: through changes of spec, scaling, timeouts and Ctrl-C."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from embedps._calls.failures import after_changes, combined, sequel, shares_applied
from embedps._calls.settling import settle
from embedps._calls.specs import refresh_specs
from embedps._calls.table_set import TableSet, table_set
from embedps._core.errors import Error, InvalidArgument, NotFound, SpecChanged, Unavailable
from embedps._core.jit import Mask
from embedps._transport.connection import Connection
from embedps._transport.retry import Continuation, Deadline
from embedps._transport.shard_call import ShardCall, try_sockets
from embedps._transport.topology import Topology

T = TypeVar("T")
# Told, before each step that it could not do without, what would finish the call from there.
KeepRest = Callable[[Callable[[], T]], None]


@dataclass(slots=True)
class Exchange(Generic[T]):
    connection: Connection
    what: str
    # As they were when `calls` were planned.
    tables: TableSet
    calls: Sequence[ShardCall]
    # Makes the result, while the replies can be read.
    finish: Callable[[], T]
    # Plans the call again for new specs, if nothing of it has been applied, or is left after a restore.
    start_over: Continuation[T] | None
    # Given in words what the old shards applied, plans the calls that have no reply for the new shards.
    # The plan may outlive the replies. Without it, a scaling makes the call fail.
    after_scaling: Callable[[str], Continuation[T]] | None = None
    # Given which tables a restore has reshaped, makes a new plan for what the replies so far leave to do.
    after_reshape: Callable[[Mask], Continuation[T]] | None = None
    # Without it, a call that is interrupted is given up.
    keep_rest: KeepRest[T] | None = None
    # Whether the requests' data is in the caller's arrays, which may change before a later attempt.
    borrows: bool = False
    _over: bool = False
    # Whether a scaling has ended the sending.
    _scaled: bool = False
    # Whether the shares last went out under a spec that trains nothing in one of the tables.
    _frozen: bool = False

    @property
    def _topology(self) -> Topology:
        return self.connection.topologies[self.tables.epoch]

    def run(self, deadline: Deadline) -> T:
        if self.keep_rest is not None:
            self.keep_rest(self._resume)
        try:
            self._topology.watched(try_sockets, self.calls, deadline)
            if self.borrows:
                for call in self.calls:
                    if call.reply is None:
                        call.copy_data()
            return self._complete(deadline)
        except BaseException as error:
            if self.keep_rest is None and not isinstance(error, Unavailable):
                self._release()
            raise

    def _resume(self) -> T:
        self.connection.open()
        if self._over:
            raise Error(f"{self.what}: this call has been finished already")
        if self.keep_rest is None:
            # The caller may have reused its arrays.
            self.start_over = None
        return self._complete(self.connection.deadline())

    def _complete(self, deadline: Deadline) -> T:
        while not self._scaled and (errors := self._send_unanswered(deadline)):
            try:
                self._catch_up(errors, deadline)
            except Error as error:
                if self._topology.successor is None or self.after_scaling is None:
                    raise self._truthful(error, errors) from None
                self._scaled = True
                break
            if (replan := self._replan()) is not None:
                return self._end_with(replan, deadline)
            self._renew()
        if self._scaled:
            return self._end_with(self._plan_for_new_shards(deadline), deadline)
        try:
            result = self.finish()
        except Error as error:
            raise self._truthful(error, {}) from None
        return self._end_with(lambda deadline=None: result, deadline)

    def _send_unanswered(self, deadline: Deadline) -> dict[int, Error]:
        """The errors, by shard."""
        waiting = [call for call in self.calls if call.reply is None]
        if not waiting:
            return {}
        relocate = self._topology.relocate
        answers = self.connection.at_once(lambda call: call.send(deadline, relocate), waiting)
        return {call.link.index: error for call, error in zip(waiting, answers, strict=True) if error}

    def _catch_up(self, errors: dict[int, Error], deadline: Deadline) -> None:
        """Read the specs again if outdated ones are all that went wrong, and raise otherwise."""
        connection, keys, topology = self.connection, self.tables.incarnations, self._topology
        for shard in [shard for shard in errors if isinstance(errors[shard], NotFound)][:1]:
            # The shard knows a dropped table only by its number; this raises with its name.
            with suppress(Unavailable):
                refresh_specs(connection, topology, shard, keys, deadline)
        outdated = [shard for shard in errors if isinstance(errors[shard], SpecChanged)]
        # Whether a freeze refuses the push depends on what the other shards have done.
        if len(held := self._held_by_freeze(errors)) < len(self.calls):
            outdated += held
        causes = [errors[shard] for shard in errors if shard not in outdated]
        if not causes:
            try:
                refresh_specs(connection, topology, outdated[0], keys, deadline)
                if deadline.left() >= 0:
                    return
                causes = [Unavailable(f"{topology.links[outdated[0]].where()}: the tables keep changing")]
            except Unavailable as error:
                causes = [error.with_traceback(None)]
        raise combined(self.what, errors | dict.fromkeys(outdated, causes[0]), self._resume)

    def _plan_for_new_shards(self, deadline: Deadline) -> Continuation[T]:
        assert self.after_scaling is not None
        if errors := settle(self.connection, self.calls, deadline):
            # The error's `shards` vouches for all others, so it has those known not to have applied it, too.
            waiting = [call.link.index for call in self.calls if call.reply is None]
            errors = dict.fromkeys(waiting, next(iter(errors.values()))) | errors
            raise self._truthful(combined(self.what, errors, self._resume), {})
        changes = self._changes({})
        return self.after_scaling(changes and f"before the cluster was scaled, {changes}")

    def _held_by_freeze(self, errors: dict[int, Error]) -> list[int]:
        pushes = [call for call in self.calls if self._frozen and call.method == "Push"]
        shards = [call.link.index for call in pushes if not call.request.begun]
        return [shard for shard in shards if isinstance(errors.get(shard), InvalidArgument)]

    def _reshaped(self) -> Mask:
        return self.tables.reshaped(self.connection.tables)

    def _replan(self) -> Continuation[T] | None:
        if not any(call.maybe_applied for call in self.calls) and self.start_over is not None:
            return self.start_over
        reshaped = self._reshaped()
        if reshaped.any() and self.after_reshape is not None:
            rest = self.after_reshape(reshaped)
            # What this plan did to the tables that the restore left alone stays done.
            return rest if reshaped.all() else partial(sequel, rest, self._changes({}))
        return self.start_over if reshaped.all() else None

    def _renew(self) -> None:
        """The shares that are left go out as they are, under the new revisions.

        A push goes on under a freeze only once a shard has confirmed its share. One that is merely in doubt
        is asked as a plain push: the shard repeats its outcome if it has one, and refuses otherwise.
        """
        latest = table_set(self.connection, self.tables.incarnations)
        self._frozen = not latest.trainable.all()
        begun = any(call.reply is not None for call in self.calls)
        for call in self.calls:
            call.request.call.revisions[:] = latest.revisions
            if begun and call.method == "Push":
                call.request.begun = True

    def _truthful(self, error: Error, errors: dict[int, Error]) -> Error:
        """`error`, with what the shards have applied nonetheless."""
        return after_changes(error, changes) if (changes := self._changes(errors)) else error

    def _changes(self, errors: dict[int, Error]) -> str:
        applied, in_doubt = [], []
        for call in self.calls:
            shard = call.link.index
            # A shard finds a request invalid only if it has no outcome to repeat, or cannot read it now.
            never = isinstance(errors.get(shard), InvalidArgument) and not self._reshaped().any()
            if call.changes and call.reply is not None:
                applied.append(shard)
            elif call.changes and call.maybe_applied and not never:
                in_doubt.append(shard)
        return shares_applied(applied, in_doubt)

    def _end_with(self, rest: Continuation[T], deadline: Deadline) -> T:
        if self.keep_rest is not None:
            self.keep_rest(rest)
        self._release()
        return rest(deadline=deadline)

    def _release(self) -> None:
        self._over = True
        for call in self.calls:
            call.release()
