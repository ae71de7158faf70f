"""What a shard's calls and catalog changes need of its disk."""

from collections.abc import Mapping
from typing import Any

from embedps._core.errors import DataLoss
from embedps._core.jit import Bytes
from embedps.v1.control_pb2 import Change
from embedps_server.log.frames import NO_DATA, Progress
from embedps_server.replication.history import History
from embedps_server.store.state import ShardState
from embedps_server.store.table import Table
from embedps_server.store.table_share import Home


class Storage:
    """This one keeps nothing, for durability "none"; `FolderStorage` is the other.

    The shard's lock is held, except where a method says that it is not.
    """

    # Whether what is lost here can come back, by putting a folder back.
    durable = False
    # Why the disk refused the last change, or nothing if it took it. No lock.
    write_error = ""

    @property
    def history(self) -> History:
        """Of the records that are kept. No lock."""
        return History()

    @property
    def problem(self) -> str:
        """Why the disk refused the last change or snapshot, or nothing if it took them. No lock."""
        return ""

    @property
    def snapshots_taken(self) -> int:
        return 0

    @property
    def lag(self) -> float:
        """From 1 on, calls should wait for the disk. No lock."""
        return 0.0

    def recover(self) -> ShardState:
        raise DataLoss('it restarted with durability "none"')

    def start(self) -> None:
        """Begin the work that goes on beside calls, once recovery is over. No lock."""

    def wait_for_snapshot(self) -> None:
        """Until none is being written. No lock."""

    def begin_afresh(self, state: ShardState) -> None:
        """Keep this state, which has no rows, in place of whatever was kept. No lock."""

    def check_present(self) -> None:
        """Raise DataLoss if records could not be kept."""

    def hold_room(self, state_bytes: int, for_call: bool = True) -> None:
        """Raise Unavailable unless a state of this size can be kept. Refusing a call is a `problem`."""

    def trim_room(self, state_bytes: int) -> None:
        """Give back what was held for a larger state than this."""

    def drop_spares(self) -> bool:
        """Free the disk space that is kept only for speed. Returns whether there was any. No lock."""
        return False

    def append(self, kind: int, message: Any, data: Bytes = NO_DATA, must_fit: bool = False) -> None:
        """Keep one record, or raise and keep nothing. With `must_fit`, a full disk gives way."""

    def sync(self) -> None:
        """Must come between appending a record and any reply that depends on it. Needs no lock."""

    def flush(self) -> None:
        """Put every record on the disk, whatever the durability. No lock."""

    def after_record(self, state: ShardState) -> None:
        """The last record is applied."""

    def after_shrinking(self, state: ShardState, size_before: int) -> None:
        """In place of `after_record`, for one that may have freed rows."""

    def keep_restored(self, change: Change, tables: Mapping[int, Table], progress: Progress) -> None:
        """No lock."""

    def kept_restored(self, change: Change, home: Home) -> dict[int, Table]:
        """No lock."""
        raise DataLoss("no restored rows are kept")

    def forget_restored(self, after_revision: int) -> None:
        """No lock."""

    def close(self, snapshot: bool) -> None:
        """Once the state is closed. No lock."""
