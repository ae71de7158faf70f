"""The checkpoints that the schedule has written: adding one, and deleting the oldest.

One is the schedule's if the catalog lists its name, with the attempt that its manifest names. That holds for
no copy, nothing written over it, and nothing of another cluster.
"""

import contextlib
import logging
from datetime import UTC, datetime

from embedps._core.errors import DataLoss, InvalidArgument, NotFound, StorageUnavailable
from embedps.v1.coordinator_pb2 import Attempt, CreateCheckpointRequest
from embedps.v1.storage_pb2 import Catalog, Schedule
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.coordinator.changes import Changes
from embedps_server.coordinator.shards import patience_of
from embedps_server.coordinator.transactions import Transactions
from embedps_server.machine.machine import Machine

_log = logging.getLogger("embedps")

MOST_KEPT = 1000
# Where nothing can be deleted, the catalog must not grow for ever.
_MOST_LISTED = 2 * MOST_KEPT


class Series:
    """For the worker of `Operations` alone. Whatever is interrupted, the next call finishes."""

    def __init__(
        self, transactions: Transactions, changes: Changes, manifests: Manifests, machine: Machine
    ) -> None:
        self._transactions, self._changes, self._manifests = transactions, changes, manifests
        self._clock = machine.clock

    def _is_ours(self, entry: Schedule.Entry) -> bool:
        try:
            return self._manifests.read(entry.name).attempt == entry.attempt
        except NotFound:
            return False
        except (DataLoss, InvalidArgument) as error:
            _log.warning("checkpoint %r may not be the schedule's, and stays: %s", entry.name, error)
            return False

    def extend(self, attempt: Attempt) -> None:
        """Write one, unless an interrupted try turns out to have done so."""
        self._manifests.check_writable()
        entry = self._transactions.catalog.schedule.writing
        if not (entry.name and self._is_ours(entry)):
            if entry.name:
                with contextlib.suppress(StorageUnavailable):
                    self._manifests.tidy(entry.name)
            entry = self._begin(attempt)
        request = CreateCheckpointRequest(attempt=Attempt(id=entry.attempt), name=entry.name)
        created = self._changes.create_checkpoint(request).checkpoint.created

        def list_it(catalog: Catalog) -> None:
            schedule = catalog.schedule
            schedule.kept.add(name=entry.name, attempt=entry.attempt, began=entry.began, created=created)
            del schedule.kept[:-_MOST_LISTED]
            schedule.ClearField("writing")

        self._transactions.ledger.update(list_it)

    def _begin(self, attempt: Attempt) -> Schedule.Entry:
        now, cluster = self._clock.time(), self._transactions.catalog.latest.cluster
        # Clusters that share a folder must not write under one name.
        name = f"scheduled-{datetime.fromtimestamp(now, UTC):%Y%m%d-%H%M%S}-{cluster >> 32:08x}"
        entry = Schedule.Entry(name=name, attempt=attempt.id, began=int(now * 1e6))
        self._transactions.ledger.update(lambda catalog: catalog.schedule.writing.CopyFrom(entry))
        return entry

    def delete_oldest(self, attempt: Attempt) -> None:
        """Right after `extend`. One that cannot be deleted holds up no other, and is tried next time."""
        schedule = self._transactions.catalog.schedule
        staying, room, failure = [schedule.kept[-1]], schedule.keep - 1, None
        for entry in reversed(schedule.kept[:-1]):
            try:
                if not self._is_ours(entry):
                    self._manifests.tidy(entry.name)
                elif room:
                    room -= 1
                    staying.append(entry)
                else:
                    self._delete(entry.name, patience_of(attempt))
            except StorageUnavailable as error:
                staying.append(entry)
                failure = error

        def list_those(catalog: Catalog) -> None:
            del catalog.schedule.kept[:]
            catalog.schedule.kept.extend(reversed(staying))

        self._transactions.ledger.update(list_those)
        if failure:
            raise StorageUnavailable(f"the checkpoint is written, but an old one is not deleted: {failure}")

    def _delete(self, name: str, patience: float) -> None:
        """Not as a user's deletion, whose answers would push users' own out of the catalog."""
        self._changes.release_files(name, patience)
        self._manifests.remove(name)
        self._manifests.tidy(name)
        _log.info("deleted checkpoint %r, which the schedule no longer keeps", name)
