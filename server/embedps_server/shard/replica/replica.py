"""One of a shard's replicas: it leads when the catalog says so, and otherwise takes the primary's log."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from embedps._core.errors import DataLoss, Error, InvalidArgument, Unavailable
from embedps._core.jit import Bytes
from embedps.v1.replication_pb2 import PollReply, PollRequest, Receipt, Shipment, TermStart
from embedps_server.config import ShardConfig
from embedps_server.log.kinds import TERM
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Steps, Turn
from embedps_server.replication.backup import Promise
from embedps_server.shard.replica.lifetime import Lifetime
from embedps_server.shard.replica.receiver import Receiver
from embedps_server.shard.replica.shipper import Shipper
from embedps_server.shard.replica.storage import ReplicaStorage
from embedps_server.shard.replica.term_lead import TermLead
from embedps_server.shard.replica.upkeep import Upkeep
from embedps_server.shard.shard import Shard
from embedps_server.store.state import ShardState, check_same_epoch

_log = logging.getLogger("embedps")

# A poll waits this long for the lead that it has begun, to save the coordinator another.
_TAKE_OVER_SECONDS = 0.1
_TURN_SECONDS = _RESIGN_SECONDS = 1.0


class Replica:
    def __init__(self, config: ShardConfig, shard: Shard, machine: Machine) -> None:
        assert isinstance(shard.storage, ReplicaStorage)
        self._config, self._shard, self._machine = config, shard, machine
        self._guarded, self._storage, self._threads = shard.guarded, shard.storage, machine.threads
        self._receiver = Receiver(shard, shard.storage, machine.threads)
        # Held through a shipment, and taken before the state's lock.
        self._receiving = Turn(machine.threads)
        # Guards what follows. It is taken last, and never held while the disk works: polls must not wait.
        self._lock = threading.Lock()
        self._promise = Promise(1 + machine.random.getrandbits(63), shard.storage.history.last_term)
        self._lifetime = Lifetime(shard.storage.folder, config.durability, machine.random)
        self._lead: TermLead | None = None
        # What the shard had before its first term.
        self._own_lead = shard.guarded.lead
        self._received = 0
        shard.storage.is_tended = True
        # Whether a worker is beginning a term or loading a state. There is one at a time.
        self._is_busy = self._has_resigned = False
        # No last snapshot if it has records that the next primary may lack: there they could not be cut.
        self._may_snapshot = True
        self._lifetime.resume(shard.guarded.state.cluster if shard.guarded.state else 0)
        self._upkeep = Upkeep(shard, shard.storage, self._lifetime, lambda: self._is_busy, machine.threads)

    def _check_addressee(self, request: PollRequest | Shipment) -> None:
        config, state = self._config, self._guarded.state
        check_same_epoch(config.epoch, request.epoch)
        if (request.shard, request.replica) != (config.index, config.replica):
            raise InvalidArgument(f"this is replica {config.replica} of shard {config.index}")
        if state is not None and request.cluster not in (0, state.cluster):
            raise DataLoss(f"{config.folder} belongs to another cluster, {state.cluster:016x}")
        if self._has_resigned:
            raise Unavailable("the replica is stopping")

    def _end_outdated_lead(self) -> None:
        if self._own_lead is not None and self._promise.term:
            self._own_lead.is_over = True
        if (lead := self._lead) is not None and (lead.term < self._promise.term or self._has_resigned):
            lead.end()
            self._lead = None

    def _in_background(self, work: Callable[[], None]) -> None:
        """Under the lock."""

        def steps() -> Steps:
            yield None
            try:
                work()
            except Exception as error:
                _log.error("%s", error, exc_info=not isinstance(error, Error | OSError))
            finally:
                self._is_busy = False

        self._is_busy = True
        self._threads.start("role", steps())

    def poll(self, order: PollRequest) -> PollReply:
        self._check_addressee(order)
        with self._lock:
            self._promise.hear(order.group.term)
            self._end_outdated_lead()
            if takes_over := not self._is_busy and self._may_lead(order):
                self._in_background(partial(self._take_over, order))
        if takes_over:
            self._threads.wait(lambda: not self._is_busy, _TAKE_OVER_SECONDS)
        config, state, history = self._config, self._guarded.state, self._storage.history
        reply = PollReply(
            cluster=state.cluster if state else 0,
            last_term=history.last_term,
            end=history.end,
            write_error=self._storage.watch.problem,
            pid=os.getpid(),
            node=config.node,
            folder=str(config.folder),
            received=self._received,
        )
        with self._lock:
            reply.process, reply.term = self._promise.process, self._promise.term
            reply.life, lead = self._lifetime.life, self._lead
        if lead is not None:
            lead.obey(order, reply)
        return reply

    def _may_lead(self, order: PollRequest) -> bool:
        return not self._has_resigned and self._promise.may_lead(order.group, self._lifetime.life)

    def _take_over(self, order: PollRequest) -> None:
        config, guarded, storage, group = self._config, self._guarded, self._storage, order.group
        if guarded.state is None:
            if not order.HasField("latest"):
                return
            state = ShardState.after_loss(order.latest, config.index, guarded.lost, self._machine.random)
            storage.begin_afresh(state)
            guarded.state = state
        with guarded.locked():
            guarded.check_open()
            with self._lock:
                if not self._may_lead(order):
                    return
            guarded.lead, is_first = None, not storage.history.starts
            start = TermStart(
                term=group.term,
                index=storage.history.end + 1,
                process=group.process,
                replicas=group.replicas,
            )
            storage.append(TERM, start, must_fit=True)
            guarded.lead = lead = TermLead(order, storage.history.end, self._threads)
            with self._lock:
                self._promise.led(group.term)
                self._lead = lead
                self._end_outdated_lead()
            self._shard.expiry.restart_time()
        _log.info("replica %d of shard %d leads term %d", config.replica, config.index, group.term)
        if is_first or group.replicas == 1:
            # After a power loss it must not lead by itself beside the next primary, nor seem to be outdated.
            storage.flush()
        for replica in range(group.replicas):
            if replica != group.primary.replica:
                lead.shippers.start("shipper", Shipper(replica, lead, storage, config, self._machine).steps())

    def ship(self, shipment: Shipment, data: Bytes) -> Receipt:
        self._check_addressee(shipment)
        self._received += len(data)
        if shipment.records:
            self._shard.wait_for_disk(len(data))
        if not self._receiving.take(_TURN_SECONDS):
            raise Unavailable("the replica is still busy with an earlier shipment")
        try:
            return self._receive(shipment, data)
        finally:
            self._receiving.give_back()

    def _receive(self, shipment: Shipment, data: Bytes) -> Receipt:
        with self._lock:
            if self._lead is not None and self._lead.term == shipment.term:
                raise Unavailable("this replica is the sender itself")
            try:
                self._promise.admit(shipment)
            finally:
                self._end_outdated_lead()
            receipt = Receipt(process=self._promise.process, life=self._lifetime.life, busy=self._is_busy)
        if receipt.busy and shipment.process:
            raise Unavailable("the replica is loading another state")
        if receipt.busy:
            return receipt
        if not shipment.process:
            self._describe_log(receipt)
        elif shipment.cut_to:
            receipt.life = self._replace_log(shipment.term, partial(self._storage.cut_to, shipment.cut_to))
        elif not shipment.HasField("file"):
            self._receiver.take_records(shipment, data, partial(self._check_term, shipment.term))
        elif draft := self._receiver.take_file(shipment, data):
            install = partial(self._storage.install, draft, shipment.file.number, self._guarded.state is None)
            receipt.life = self._replace_log(shipment.term, install)
        return receipt

    def _check_term(self, term: int) -> None:
        with self._lock:
            self._promise.check_term(term)

    def _describe_log(self, receipt: Receipt) -> None:
        self._shard.control.stand_back()
        self._receiver.forget()
        # With the lock, a call that came before its lead ended is in the history or will never be.
        with self._guarded.locked():
            if self._guarded.state is not None:
                receipt.history.CopyFrom(self._storage.history.to_message())
                with suppress(DataLoss):
                    receipt.snapshot_end = self._storage.newest_snapshot()[1]
        self._storage.sync()

    def _replace_log(self, term: int, load: Callable[[], ShardState]) -> int:
        """Returns the life that this begins."""
        with self._lock:
            self._promise.check_term(term)
            if self._is_busy or self._has_resigned:
                raise Unavailable("the replica is busy")
            self._lifetime.begin()
            self._in_background(partial(self._load, load))
            return self._lifetime.life

    def _load(self, load: Callable[[], ShardState]) -> None:
        try:
            self._lifetime.store()
            self._shard.drop_state("it is loading another state")
            self._guarded.state = load()
        except Exception as error:
            with self._lock:
                self._lifetime.begin()
            if self._guarded.state is None:
                self._guarded.lost = str(error)
            raise

    def apply_soon(self) -> None:
        """For a caller that cannot do so itself once the receipt has gone."""
        self._upkeep.apply_soon()

    def resign(self) -> None:
        with self._guarded.locked():
            self._shard.expiry.record_time()
            lead, self._guarded.lead = self._guarded.lead, None
        try:
            if lead is not None and not lead.is_over:
                lead.confirm(has_appended=True, patience=_RESIGN_SECONDS)
        except Unavailable:
            self._may_snapshot = False
        with self._lock:
            self._has_resigned = True
            self._end_outdated_lead()
        self._upkeep.stop()

    def close(self) -> None:
        self.resign()
        self._threads.wait(lambda: not self._is_busy)
        has_state = self._guarded.state is not None
        self._shard.close(self._may_snapshot, then=self._lifetime.pause if has_state else None)
