"""A backup's side of shipments: putting their pieces together, and appending records."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from embedps._core.errors import InvalidArgument, Unavailable
from embedps._core.jit import Bytes
from embedps._core.limits import MAX_CALL_BYTES
from embedps._wire.framing import DATA_OFFSET
from embedps._wire.sockets import message_buffer
from embedps.v1.replication_pb2 import Shipment
from embedps_server.log import kinds
from embedps_server.log.folder import RESTORE, SNAPSHOT
from embedps_server.log.frames import NO_DATA, Frame
from embedps_server.log.restores import restored_revision
from embedps_server.machine.threads import Threads
from embedps_server.shard.replica import parcels
from embedps_server.shard.replica.applier import MAY_SHRINK, Applier
from embedps_server.shard.replica.storage import ReplicaStorage
from embedps_server.shard.shard import Shard


class Receiver:
    """For one shipment at a time."""

    def __init__(self, shard: Shard, storage: ReplicaStorage, threads: Threads) -> None:
        self._applier = Applier(shard, storage, threads)
        self._shard, self._storage, self._disk = shard, storage, storage.folder.disk
        self.draft = storage.folder.path / "incoming.tmp"
        # Of the whole that is under way: the records' bytes, and how many have come.
        self._whole, self._received = NO_DATA, 0

    def forget(self) -> None:
        self._whole, self._received = NO_DATA, 0
        self._disk.remove(self.draft)

    def _completes(self, shipment: Shipment, data: Bytes) -> bool:
        if shipment.offset not in (0, self._received) or shipment.offset + len(data) > shipment.size:
            raise Unavailable(f"expected the piece at {self._received:,}, got that at {shipment.offset:,}")
        self._received = shipment.offset + len(data)
        return self._received == shipment.size

    def take_file(self, shipment: Shipment, data: Bytes) -> Path | None:
        """Returns a snapshot's draft once that is whole."""
        disk, file = self._disk, shipment.file
        if file.kind not in (SNAPSHOT, RESTORE):
            raise InvalidArgument(f"expected a snapshot or a restore file, got {file.kind!r:.40}")
        is_whole = self._completes(shipment, data)
        if not shipment.offset:
            self._storage.make_room_for(self.draft, shipment.size, takes_reserve=file.kind == SNAPSHOT)
        elif disk.size(self.draft) != shipment.size:
            raise Unavailable(f"{self.draft} was removed")
        fd = disk.create(self.draft, overwrite=True)
        try:
            disk.write(fd, [data], shipment.offset)
            # Piece by piece, so that no receipt waits for the whole.
            disk.sync(fd)
            disk.uncache(fd, self._received)
        finally:
            disk.close(fd)
        if is_whole and file.kind == RESTORE:
            self._storage.keep_shipped_restore(self.draft, file.number)
        return self.draft if is_whole and file.kind == SNAPSHOT else None

    def take_records(self, shipment: Shipment, data: Bytes, check_term: Callable[[], None]) -> None:
        is_whole = self._completes(shipment, data)
        if len(data) < shipment.size:
            if shipment.size > 2 * MAX_CALL_BYTES:
                raise InvalidArgument(f"expected records of at most {2 * MAX_CALL_BYTES:,} bytes")
            if not shipment.offset:
                self._whole = message_buffer(shipment.size, -DATA_OFFSET)
            self._whole[shipment.offset : self._received] = data
            if not is_whole:
                return
            data, self._whole = self._whole, NO_DATA
        if shipment.records:
            self._append(parcels.frames_of(shipment, data), shipment.first, check_term)
        self._storage.sync()

    def _append(self, frames: Sequence[Frame], first: int, check_term: Callable[[], None]) -> None:
        guarded, storage = self._shard.guarded, self._storage
        self._applier.wait_until_ready(frames)
        with guarded.locked():
            check_term()
            state = guarded.require()
            if first != storage.history.end + 1:
                raise Unavailable(f"expected record {storage.history.end + 1}, got {first}")
            # A restore comes first in its shipment.
            restore = self._open_restore(revision) if (revision := restored_revision(frames[0])) else None
            try:
                for frame in frames:
                    storage.append_frame(
                        frame, must_fit=frame.kind in (*MAY_SHRINK, kinds.TERM, kinds.RETIRE)
                    )
            finally:
                appended = frames[: storage.history.end + 1 - first]
                # The receipt need not wait for this.
                guarded.defer(partial(self._applier.apply, state, appended, first, restore))

    def _open_restore(self, revision: int) -> BinaryIO:
        """Before its record is appended, which must then apply even if the file is deleted."""
        path = self._storage.folder.file(RESTORE, revision)
        try:
            return self._disk.read(path)
        except FileNotFoundError:
            raise Unavailable(f"{path} was removed") from None
