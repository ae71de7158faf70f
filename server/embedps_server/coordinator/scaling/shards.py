"""Another number of shards: heirs copy, the sources retire, and one catalog write decides."""

import contextlib
import logging
from typing import Any

from embedps._core.errors import Error, Unavailable
from embedps.v1.control_pb2 import Work
from embedps.v1.coordinator_pb2 import Operation
from embedps.v1.scaling_pb2 import InheritRequest, RetireRequest, SyncRequest
from embedps.v1.storage_pb2 import Catalog, Scaling
from embedps_server.coordinator.scaling.task import ANSWER_SECONDS, Task, answers_of, finish, names_of
from embedps_server.coordinator.shard_sets import ShardSet, ShardSets
from embedps_server.coordinator.shards import patience_of, total_of
from embedps_server.coordinator.transactions import RECHECK_SECONDS, Transactions
from embedps_server.lineup import Formation
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Unanswered

_log = logging.getLogger("embedps")

# While the first copy is made, the heirs rest for this share of the time that they worked.
_REST = 0.5
# Syncing takes long at first, and rows change meanwhile. It is repeated until it is quick, up to a limit.
_QUICK_SYNC_SECONDS, _MOST_SYNCS = 0.15, 3
# Calls wait this long for a silent shard, and then go on at the old ones. It doubles, for very large shards.
_FIRST_SILENCE_SECONDS = 2.0
# After a switch that failed, training gets this many times as long as it was paused.
_RESPITE = 2.0
_MOST_FAILED_SWITCHES = 8


class ShardCountChange(Task):
    def __init__(
        self, scaling: Scaling, transactions: Transactions, sets: ShardSets, machine: Machine
    ) -> None:
        super().__init__(scaling, transactions, sets, machine)
        self._sources = sets.present
        self._heirs = sets.of(Formation(scaling.epoch, scaling.after.shards, scaling.after.replicas))
        self._patience, self._silence = patience_of(scaling.attempt), _FIRST_SILENCE_SECONDS
        self._syncs = self._failed_switches = 0
        self._switch_at = self._resume_at = self._now()

    def step(self) -> float:
        catalog, heirs = self._transactions.catalog, self._heirs
        # Now and then too: a source that has lost power may have forgotten that it resumed.
        if catalog.scaling.retirement or self._now() >= self._resume_at:
            self._transactions.commit_on_shards(ANSWER_SECONDS)
            self._edit(lambda catalog: catalog.scaling.ClearField("retirement"))
            self._resume_at = self._now() + RECHECK_SECONDS
        if self._sizes is None:
            self._check_room(heirs, range(heirs.count * self._after.replicas))
        if not catalog.latest.revision:
            self._check_in_step()
            self._commit(Work())
            return 0
        began, work = self._now(), self._inherit(catalog.last_retirement + 1, is_final=False)
        self.status.copied, self.status.phase = work.rows, "copying"
        if work.unfinished:
            self.progress += 1
            return _REST * (self._now() - began) if work.rows < self.status.rows else 0
        self._check_in_step()
        if self._now() < self._switch_at:
            return min(self._switch_at - self._now(), 0.1)
        if self._is_synced():
            self._switch()
        return 0

    def _check_in_step(self) -> None:
        if lagging := self._lagging(self._heirs, 0):
            raise Unavailable(f"not in step yet: the new {names_of(lagging)}")

    def _ask(self, shards: ShardSet, method: str, request: Any, timeout: float) -> Work:
        began = self._now()
        answers = shards.calls.ask_primaries(method, request, timeout)
        if self.status.phase == "switching" and self._now() - began >= timeout:
            self._silence = min(2 * self._silence, self._patience)
        return total_of(answers_of(answers).values())

    def _inherit(self, retirement: int, is_final: bool) -> Work:
        catalog = self._transactions.catalog
        request = InheritRequest(
            latest=catalog.latest,
            scaling=self.id,
            epoch=self._heirs.epoch,
            sources=[shard.address for shard in self._sources.reports()],
            retirement=retirement,
            is_final=is_final,
            timeout=self._silence,
        )
        return self._ask(self._heirs, "Inherit", request, self._silence + (0 if is_final else ANSWER_SECONDS))

    def _is_synced(self) -> bool:
        if self._syncs >= _MOST_SYNCS:
            return True
        began = self._now()
        for shards in (self._heirs, self._sources):
            self._ask(shards, "Sync", SyncRequest(), max(self._patience / 4, ANSWER_SECONDS))
        self._syncs += 1
        return self._now() - began <= _QUICK_SYNC_SECONDS

    def _switch(self) -> None:
        """Calls wait for all of this."""

        def number_it(catalog: Catalog) -> None:
            catalog.scaling.retirement = catalog.last_retirement = catalog.last_retirement + 1

        self._edit(number_it)
        catalog, began = self._transactions.catalog, self._now()
        number = catalog.last_retirement
        self.status.phase, self._syncs = "switching", 0
        _log.info("switching to the new shards: the old ones retire")
        try:
            request = RetireRequest(cluster=catalog.latest.cluster, epoch=self._sources.epoch, number=number)
            self._ask(self._sources, "Retire", request, self._silence)
            while (work := self._inherit(number, is_final=True)).unfinished:
                self._check_wanted(self._transactions.catalog)
                self.progress += 1
        except Exception as error:
            self._resume(began, error)
            raise
        try:
            self._commit(work)
        except Exception as error:
            # If the write is in doubt, so is who may serve. The next step finds out.
            if not isinstance(error, Unanswered):
                self._resume(began, error)
            raise
        _log.info("the switch to the new shards took %.2f s", self._now() - began)

    def _resume(self, began: float, why: Exception) -> None:
        _log.warning("the old shards go on for now: %s", why)
        with contextlib.suppress(Error):
            self._transactions.commit_on_shards(ANSWER_SECONDS)
        self.status.phase = "copying"
        self._switch_at = self._now() + _RESPITE * (self._now() - began)
        self._failed_switches += 1
        if self._failed_switches >= _MOST_FAILED_SWITCHES:
            raise Error(f"the switch to the new shards failed {self._failed_switches} times: {why}")

    def _commit(self, work: Work) -> None:
        def commit(catalog: Catalog) -> None:
            scaling = catalog.scaling
            catalog.latest.epoch, catalog.latest.shards = scaling.epoch, scaling.after.shards
            catalog.replicas, catalog.last_retirement = scaling.after.replicas, 0
            del catalog.groups[:]
            catalog.groups.extend(scaling.groups)
            finish(catalog, Operation(rows=work.rows, dropped=work.dropped))

        self._edit(commit)
