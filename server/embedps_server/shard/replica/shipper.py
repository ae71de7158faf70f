"""The primary's worker for one other replica: it brings that to the primary's log, and keeps it there."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from embedps._core.errors import DataLoss, Error, Unavailable
from embedps.v1.replication_pb2 import Receipt, Shipment
from embedps_server.config import ShardConfig
from embedps_server.log.folder import RESTORE, SNAPSHOT
from embedps_server.log.frames import Frame, open_stream
from embedps_server.log.restores import check_restored, restored_revision
from embedps_server.log.tail import Tail
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Pause, Steps
from embedps_server.replication.history import History
from embedps_server.replication.life import started_as
from embedps_server.replication.primary import Remedy, remedy_for
from embedps_server.shard.replica import parcels
from embedps_server.shard.replica.peer_link import PeerLink
from embedps_server.shard.replica.storage import ReplicaStorage
from embedps_server.shard.replica.term_lead import TermLead

_log = logging.getLogger("embedps")

# An idle replica is asked this often, so that its death is known before the next call.
_IDLE_SECONDS = 0.5
# One connection may break without a replica falling out of step.
_GRACE_SECONDS = 0.1
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS, _LONGEST_COSTLY_RETRY_SECONDS = 0.05, 0.5, 30.0
_LOADING_SECONDS = 0.05
# Calls wait this long for the file of a restore to arrive, and then go on without the replica.
_RESTORE_SECONDS = 3.0
_LEAST_KEPT_BYTES = 256 << 20
# A replica is waited for once it is no more records behind than this.
_NEAR = 8


class Shipper:
    def __init__(
        self, replica: int, lead: TermLead, storage: ReplicaStorage, config: ShardConfig, machine: Machine
    ) -> None:
        self._replica, self._lead, self._storage = replica, lead, storage
        self._config, self._machine, self._now = config, machine, machine.clock.monotonic
        self._serial = self._process = self._life = 0
        self._tail: Tail | None = None
        # When it last did all that was asked, what has gone wrong since, and whether that cost a snapshot.
        self._well_at, self._problem, self._was_costly = self._now(), "", False
        self._delay = 0.0

    def steps(self) -> Steps:
        lead = self._lead
        while not lead.is_over:
            try:
                if not lead.addresses[self._replica]:
                    self._give_up()
                    yield self._pause(_FIRST_RETRY_SECONDS)
                    continue
                with ExitStack() as cleanup:
                    cleanup.callback(lead.limit, self._replica, None)
                    cleanup.callback(self._use_tail, None)
                    link = PeerLink(lead.addresses[self._replica], self._config.security, self._machine)
                    self._link = cleanup.enter_context(closing(link))
                    link.open_socket()
                    has = yield from self._meet()
                    yield from self._keep_up(has)
            except Exception as error:
                if not lead.is_over:
                    self._failed(error)
            yield self._pause(self._delay)

    def _pause(self, seconds: float) -> Pause:
        return Pause(lambda: self._lead.is_over, seconds)

    def _failed(self, error: Exception) -> None:
        longest = _LONGEST_COSTLY_RETRY_SECONDS if self._was_costly else _LONGEST_RETRY_SECONDS
        self._delay = min(max(2 * self._delay, _FIRST_RETRY_SECONDS), longest)
        self._was_costly = False
        if self._now() - self._well_at >= _GRACE_SECONDS:
            self._give_up()
            if not self._problem:
                is_expected = isinstance(error, Error | OSError)
                _log.warning("replica %d fails: %s", self._replica, error, exc_info=not is_expected)
            self._problem = str(error)

    def _give_up(self) -> None:
        with self._lead.updating() as primary:
            primary.lost(self._replica)

    def _use_tail(self, tail: Tail | None) -> None:
        if self._tail is not None:
            self._tail.close()
        self._tail = tail

    def _send(self, shipment: Shipment, data: list[Any], is_greeting: bool = False) -> Receipt:
        lead = self._lead
        # Last of all: once the term is over, what was read from the folder may be another primary's.
        if lead.is_over or lead.addresses[self._replica] != self._link.address:
            raise Unavailable("it has moved")
        self._serial += 1
        shipment.cluster, shipment.epoch = lead.cluster, self._config.epoch
        shipment.shard, shipment.replica = self._config.index, started_as(lead.group, self._replica)
        shipment.term, shipment.serial = lead.term, self._serial
        shipment.process = 0 if is_greeting else self._process
        return self._link.ship(shipment, data)

    def _greet(self) -> Generator[Pause, None, Receipt]:
        while True:
            receipt = self._send(Shipment(), [], is_greeting=True)
            self._process, self._life = receipt.process, receipt.life
            if not receipt.busy:
                return receipt
            self._give_up()
            self._mind_the_disk()
            yield self._pause(_LOADING_SECONDS)

    def _meet(self) -> Generator[Pause | None, None, int]:
        """Returns where its log ends, once that is a beginning of ours."""
        while True:
            receipt = yield from self._greet()
            theirs, ours = History.from_message(receipt.history), self._storage.history
            remedy = remedy_for(theirs, receipt.snapshot_end, ours, self._storage.oldest_record())
            if remedy == Remedy.RECORDS:
                has = theirs.end
                break
            self._give_up()
            if remedy == Remedy.SNAPSHOT:
                has = yield from self._send_snapshot()
                break
            shared = ours.shared_with(theirs)
            _log.info("replica %d drops %d unacknowledged records", self._replica, theirs.end - shared)
            self._use_tail(self._storage.tail_from(shared + 1))
            self._send(Shipment(cut_to=shared), [])
        with self._lead.updating() as primary:
            primary.met(self._replica, self._life, has)
        return has

    def _send_snapshot(self) -> Generator[Pause | None, None, int]:
        number, end = self._storage.newest_snapshot()
        self._use_tail(self._storage.tail_from(end + 1))
        _log.info("replica %d gets a snapshot", self._replica)
        self._was_costly = True
        process, life = self._process, (yield from self._send_file(SNAPSHOT, number))
        yield from self._greet()
        if (self._process, self._life) != (process, life):
            # Ours may be the one that is damaged.
            self._storage.snapshots.request()
            raise Unavailable("it has not loaded the snapshot")
        return end

    @contextmanager
    def _mending_damage(self) -> Iterator[None]:
        """For reading our own files. A snapshot replaces one that is damaged or gone."""
        try:
            yield
        except DataLoss:
            self._was_costly = True
            self._storage.snapshots.request()
            raise

    def _send_restore(self, frame: Frame, revision: int) -> Steps:
        with self._mending_damage():
            # A damaged file would halt the replica. One that is waited for gets it newly written.
            if not self._lead.primary.awaits(self._replica):
                yield from check_restored(self._storage.folder, frame)
            yield from self._send_file(RESTORE, revision)

    def _send_file(self, kind: str, number: int) -> Generator[Pause | None, None, int]:
        """Returns the replica's life after it."""
        folder, primary, offset = self._storage.folder, self._lead.primary, 0
        path = folder.file(kind, number)
        size = folder.disk.size(path)
        with open_stream(folder.disk, path) as stream:
            while True:
                began, end = self._now(), primary.end
                if not (piece := stream.read(parcels.PIECE_BYTES)):
                    raise DataLoss(f"{path} is cut short")
                file = Shipment.File(kind=kind, number=number)
                receipt = self._send(Shipment(file=file, offset=offset, size=size), [piece])
                if (offset := offset + len(piece)) >= size:
                    return receipt.life
                if kind == RESTORE and self._now() - self._well_at > _RESTORE_SECONDS:
                    self._give_up()
                is_urgent = self._mind_the_disk() or self._lead.primary.awaits(self._replica)
                # Half of the time is for training, if there is any.
                yield self._pause(self._now() - began) if primary.end > end and not is_urgent else None

    def _mind_the_disk(self) -> bool:
        """Whether calls are held back, since the journal that is kept for the replica has grown long."""
        storage, folder = self._storage, self._storage.folder
        if self._tail is None or not (kept := storage.bytes_kept_for_others()):
            return False
        if storage.write_error:
            raise Unavailable("this disk has no room to keep records for it")
        if is_long := kept > max(folder.bytes(SNAPSHOT), _LEAST_KEPT_BYTES):
            self._lead.limit(self._replica, 0)
        return is_long

    def _keep_up(self, has: int) -> Steps:
        lead, primary, replica = self._lead, self._lead.primary, self._replica
        # The first two are from when it began to catch up.
        had, end_then, question = has, primary.end, -1
        is_near = False
        while True:
            yield Pause(lambda: primary.end > has or primary.asked > question or lead.is_over, _IDLE_SECONDS)  # noqa: B023
            question, frames = primary.asked, self._next_frames(has + 1)
            if frames and (revision := restored_revision(frames[0])):
                yield from self._send_restore(frames[0], revision)
            for shipment, data in parcels.shipments_of(frames, has + 1):
                if self._send(shipment, data).life != self._life:
                    raise Unavailable("it has lost records")
            has += len(frames)
            del frames, data
            with lead.updating():
                primary.acknowledged(replica, has, question)
                if primary.end - has <= _NEAR:
                    primary.invite(replica)
                was_near, is_near = is_near, primary.awaits(replica)
            if not (is_near and was_near):
                # The log grows by one record for every two that it gets, so that it does catch up.
                had, end_then = (has, primary.end) if was_near else (had, end_then)
                lead.limit(replica, None if is_near else end_then + _NEAR + (has - had) // 2)
            self._well_at, self._problem, self._was_costly, self._delay = self._now(), "", False, 0.0

    def _next_frames(self, first: int) -> Sequence[Frame]:
        """A restore comes first or not at all, since its file must come before it."""
        frames = self._lead.frames_from(first, parcels.PIECE_BYTES // 2)
        if frames is None:
            if self._storage.write_error:
                self._mind_the_disk()
            if self._tail is None or self._tail.index >= first:
                self._use_tail(self._storage.tail_from(first))
            assert self._tail is not None
            with self._mending_damage():
                frames = self._tail.read(first, self._lead.primary.end, parcels.PIECE_BYTES // 2)
        elif self._tail is not None and self._lead.primary.awaits(self._replica):
            self._use_tail(None)
        for position in range(1, len(frames)):
            if restored_revision(frames[position]):
                return frames[:position]
        return frames
