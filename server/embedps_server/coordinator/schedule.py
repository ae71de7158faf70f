"""When scheduled checkpoints are written, and how that is going."""

import contextlib
import logging
import math
from collections.abc import Iterator

from prometheus_client.core import Metric

from embedps._core.errors import InvalidArgument
from embedps.v1.coordinator_pb2 import (
    Attempt,
    CheckpointSchedule,
    CreateCheckpointRequest,
    Operation,
    ScheduleCheckpointsRequest,
)
from embedps.v1.storage_pb2 import Catalog
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.coordinator.changes import Changes
from embedps_server.coordinator.operations import Operations
from embedps_server.coordinator.series import MOST_KEPT, Series
from embedps_server.coordinator.transactions import Transactions
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Pause, Steps
from embedps_server.rpc.metrics import gauge, labelled

_log = logging.getLogger("embedps")

_DEFAULT_KEEP = 24
_LONGEST_INTERVAL_DAYS = 3650
# The wall clock may jump, so no wait relies on it for longer.
_LOOK_SECONDS = 1.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 5.0, 600.0


class Scheduler:
    """Only a success moves the next time on, and that is in the catalog: a restart neither adds nor skips."""

    def __init__(
        self,
        transactions: Transactions,
        operations: Operations,
        changes: Changes,
        manifests: Manifests,
        machine: Machine,
    ) -> None:
        self._transactions, self._operations, self._manifests = transactions, operations, manifests
        self._series = Series(transactions, changes, manifests, machine)
        self._clock, self._random, self._threads = machine.clock, machine.random, machine.threads.apart()
        self._problem, self._failures = "", 0
        self._retry_at, self._retry_seconds = -math.inf, 0.0
        self._is_started = self._is_stopped = False
        if self._catalog.schedule.every:
            self._start()

    def _start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._threads.start("schedule", self._run())

    def stop(self) -> None:
        self._is_stopped = True
        self._threads.wake()

    @property
    def _catalog(self) -> Catalog:
        return self._transactions.ledger.catalog or Catalog()

    def schedule_checkpoints(self, request: ScheduleCheckpointsRequest) -> Operation:
        """A change, for the worker of `Operations`."""
        before = self._catalog.schedule
        every = request.every if request.HasField("every") else before.every
        keep = request.keep if request.HasField("keep") else before.keep or _DEFAULT_KEEP
        if not (every or request.HasField("every")):
            raise InvalidArgument("every: no checkpoints are scheduled yet, so say how often")
        if every and not 1 <= every <= _LONGEST_INTERVAL_DAYS * 86_400:
            raise InvalidArgument(f"every: expected 1 s to {_LONGEST_INTERVAL_DAYS:,} days, got {every:g} s")
        if not 1 <= keep <= MOST_KEPT:
            raise InvalidArgument(f"keep: expected a whole number from 1 to {MOST_KEPT:,}, got {keep}")
        if every:
            self._manifests.check_writable()
            self._start()

        def edit(catalog: Catalog) -> None:
            catalog.schedule.every, catalog.schedule.keep = every, keep

        self._transactions.ledger.update(edit)
        # The schedule is set, whatever becomes of the answer.
        with contextlib.suppress(Exception):
            self._transactions.remember(request.attempt, Operation())
        if every:
            _log.info("scheduled a checkpoint every %g s, keeping %d", every, keep)
        else:
            _log.info("turned the schedule of checkpoints off")
            self._problem = ""
        self._retry_at, self._retry_seconds = -math.inf, 0.0
        return Operation()

    def _seconds_left(self) -> float:
        schedule = self._catalog.schedule
        since = self._clock.time() - (schedule.kept[-1].began / 1e6 if schedule.kept else -math.inf)
        # If the last one lies far ahead, a clock was wrong, and waiting for it could take years.
        left = schedule.every - since if abs(since) < schedule.every else 0.0
        return max(left, self._retry_at - self._clock.monotonic())

    def _is_on(self) -> bool:
        # Checkpoints of no table would push out those that could bring dropped tables back.
        catalog = self._catalog
        return bool(catalog.schedule.every and catalog.latest.tables)

    def _run(self) -> Steps:
        while not self._is_stopped:
            left = self._seconds_left() if self._is_on() else math.inf
            yield Pause(lambda: self._is_stopped, min(left, _LOOK_SECONDS))
            if self._is_on() and self._seconds_left() <= 0:
                self._take_turn()

    def _take_turn(self) -> None:
        attempt = Attempt(id=self._random.randbytes(16).hex(), cluster=self._catalog.latest.cluster)
        request, advance = CreateCheckpointRequest(attempt=attempt), self._operations.advance
        try:
            while not self._is_stopped and not advance(self.scheduled_checkpoint, request).done:
                pass
        except Exception as error:
            # `Operations` has logged it.
            self._problem, self._failures = str(error) or repr(error), self._failures + 1
            self._retry_seconds = min(2 * self._retry_seconds or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
            self._retry_at = self._clock.monotonic() + min(self._retry_seconds, self._catalog.schedule.every)

    def scheduled_checkpoint(self, request: CreateCheckpointRequest) -> Operation:
        """A change, for the worker of `Operations`. The schedule may have changed while it waited."""
        if self._is_on() and self._seconds_left() <= 0:
            self._series.extend(request.attempt)
            self._series.delete_oldest(request.attempt)
            self._problem, self._retry_seconds = "", 0.0
        return Operation()

    def report(self) -> CheckpointSchedule | None:
        schedule = self._catalog.schedule
        if not schedule.every:
            return None
        due = int((self._clock.time() + self._seconds_left()) * 1e6)
        report = CheckpointSchedule(every=schedule.every, keep=schedule.keep, due=due, problem=self._problem)
        if schedule.kept:
            report.last_name, report.last_created = schedule.kept[-1].name, schedule.kept[-1].created
        return report

    def metrics(self) -> Iterator[Metric]:
        report, name = self.report() or CheckpointSchedule(), "scheduled_checkpoint"
        yield gauge(f"{name}_interval_seconds", "0 while none are scheduled.", report.every)
        yield gauge(f"{name}_failing", "1 if the last try failed.", bool(report.problem))
        yield gauge(f"{name}_last_success_timestamp_seconds", "0 for none.", report.last_created / 1e6)
        yield labelled(f"{name}_failures", "Tries that failed.", [], [([], self._failures)], counts=True)
