"""Runs changes one at a time, each once, however often its client asks."""

import contextlib
import copy
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from embedps._core.errors import InvalidArgument, StorageUnavailable, Unavailable
from embedps.v1.coordinator_pb2 import Attempt, Operation
from embedps_server.coordinator.scaling.scaler import Scaler
from embedps_server.coordinator.shards import Shards, patience_of
from embedps_server.coordinator.transactions import RECHECK_SECONDS, Transactions
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Pause, Steps
from embedps_server.rpc.hosting import Unanswered, unanswered_on_failure
from embedps_server.store.state import check_same_cluster

_log = logging.getLogger("embedps")

# How long a request waits for its change before answering "not yet".
_WAIT_SECONDS = 0.25
_IDLE_SECONDS = 0.5
MAX_WAITING = 1024


@dataclass
class _Job:
    """One try at an attempt."""

    change: Callable[[Any], Operation]
    request: Any
    # The latest `Attempt.round` that asked for it while it ran.
    round: int
    # Whether an earlier try may have taken effect. Then no failure is a refusal.
    follows_unanswered: bool
    outcome: Operation | Exception | None = None
    ended_at: float = 0.0
    reported: bool = False

    def is_due_again(self, attempt: Attempt, now: float) -> bool:
        if not isinstance(self.outcome, StorageUnavailable):
            return self.reported and isinstance(self.outcome, Unavailable | OSError)
        # Clients of 0.1.0 keep asking, and each try may write every table again.
        return attempt.round != self.round or (self.reported and now > self.ended_at + patience_of(attempt))


class Operations:
    def __init__(
        self, transactions: Transactions, shards: Shards, machine: Machine, scaler: Scaler | None = None
    ) -> None:
        self._transactions, self._shards, self._scaler = transactions, shards, scaler
        self._clock, self._threads = machine.clock, machine.threads
        # Guards `_jobs`, and adding to `_waiting`.
        self._lock = threading.Lock()
        # By Attempt.id, oldest first. One that has ended stays for a while, in case its answer is lost.
        self._jobs: dict[str, _Job] = {}
        self._waiting: deque[_Job] = deque()
        self._recheck_at = self._clock.monotonic()
        self._stopping = self._stopped = False
        self._threads.start("changes", self._work())

    def _check(self, attempt: Attempt) -> None:
        if not 0 < len(attempt.id.encode()) <= 64 or not attempt.timeout >= 0:
            raise InvalidArgument("attempt: expected an id of 1 to 64 bytes and a timeout of 0 or more")
        check_same_cluster(self._transactions.catalog.latest.cluster, attempt.cluster)

    def advance(
        self,
        change: Callable[[Any], Operation],
        request: Any,
        shortcut: Callable[[Any], Operation | None] = lambda _request: None,
    ) -> Operation:
        """Start the change if it is new, wait a little, and say how it stands.

        `shortcut` may answer a new request from the catalog, without waiting for its turn.
        """
        self._check(attempt := request.attempt)
        is_new = attempt.id not in self._jobs and self._transactions.finished(attempt) is None
        if is_new and (answer := shortcut(request)):
            answer.done = True
            return answer
        with unanswered_on_failure("the change is not confirmed"):
            job = self._job_for(change, request)
            self._threads.wake()
            self._threads.wait(lambda: job.outcome is not None, _WAIT_SECONDS)
            if not isinstance(outcome := job.outcome, Exception):
                answer = copy.deepcopy(outcome or Operation())
                answer.done, answer.progress = outcome is not None, self._shards.progress
                if self._scaler is not None:
                    answer.progress += self._scaler.progress
                    if not answer.done and (scaling := self._scaler.status()):
                        answer.scaling.CopyFrom(scaling)
                return answer
        job.reported = True
        raise outcome

    def _job_for(self, change: Callable[[Any], Operation], request: Any) -> _Job:
        attempt = request.attempt
        with self._lock:
            last = self._jobs.get(attempt.id)
            if last is not None and not last.is_due_again(attempt, self._clock.monotonic()):
                last.round = attempt.round
                return last
            if len(self._waiting) >= MAX_WAITING:
                raise Unavailable(f"{MAX_WAITING} changes are waiting already")
            job = _Job(change, request, attempt.round, isinstance(last and last.outcome, Unanswered))
            self._waiting.append(job)
            self._jobs.pop(attempt.id, None)
            self._jobs[attempt.id] = job
            if len(self._jobs) > 2 * MAX_WAITING:
                del self._jobs[next(iter(self._jobs))]
            return job

    def _work(self) -> Steps:
        try:
            while not self._stopping:
                if self._waiting:
                    self._run(self._waiting.popleft())
                    yield None
                else:
                    self._recheck_if_due()
                    yield Pause(lambda: self._waiting or self._stopping, _IDLE_SECONDS)
        finally:
            self._stopped = True

    def _recheck_if_due(self) -> None:
        """After a restart or a failure, this finishes the last change or aborts one that was staged."""
        if self._clock.monotonic() >= self._recheck_at:
            # Whoever asks for the next change hears of what is wrong.
            with contextlib.suppress(Exception):
                self._settle()
                self._transactions.keep_room()
                self._transactions.commit_on_shards(_IDLE_SECONDS)
                self._recheck_at = self._clock.monotonic() + RECHECK_SECONDS

    def _settle(self) -> None:
        """A scaling that an earlier coordinator or job has begun comes before all else."""
        self._transactions.ledger.settle()
        if self._scaler is not None:
            self._scaler.see_through()

    def _run(self, job: _Job) -> None:
        try:
            job.outcome = self._answer(job)
        except Exception as error:
            job.ended_at = self._recheck_at = self._clock.monotonic()
            job.outcome = error
            _log.warning("%s failed: %s", job.change.__name__.replace("_", " "), error)

    def _answer(self, job: _Job) -> Operation:
        attempt = job.request.attempt
        with unanswered_on_failure("the catalog cannot be changed now"):
            self._settle()
        if (answer := self._transactions.finished(attempt)) is not None:
            with unanswered_on_failure("the change has taken effect, but not every shard confirms it"):
                self._transactions.commit_on_shards(patience_of(attempt))
                # A piece of a message keeps all of it in memory.
                return copy.deepcopy(answer)
        if job.follows_unanswered:
            with unanswered_on_failure("the change may have taken effect"):
                return job.change(job.request)
        return job.change(job.request)

    def stop(self) -> None:
        """Returns when the change under way, if any, has ended."""
        self._stopping = True
        self._threads.wake()
        self._threads.wait(lambda: self._stopped)
