"""Begins a scaling, sees it through, or gives it up. All but `cancel` run in the worker of `Operations`."""

import contextlib
import copy
import logging

from embedps._core.checks import whole_number
from embedps._core.errors import Error, InvalidArgument, NotFound, Unavailable
from embedps.v1.coordinator_pb2 import Operation, ScaleRequest, ScalingStatus
from embedps.v1.replication_pb2 import Group
from embedps.v1.storage_pb2 import Catalog, Counts, Failure, Scaling
from embedps_server.config import MAX_REPLICAS, MAX_SHARDS, CoordinatorConfig
from embedps_server.coordinator.epochs import add_groups
from embedps_server.coordinator.scaling.replicas import ReplicaCountChange
from embedps_server.coordinator.scaling.shards import ShardCountChange
from embedps_server.coordinator.scaling.task import ANSWER_SECONDS, Task, whole_sources
from embedps_server.coordinator.shard_sets import ShardSets
from embedps_server.coordinator.shards import patience_of
from embedps_server.coordinator.transactions import Transactions, add_answer
from embedps_server.lineup import describe_size, present_formation
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Unanswered, error_for, message_of

_log = logging.getLogger("embedps")

_RETRY_SECONDS = 0.1


def _in_words(counts: Counts) -> str:
    return describe_size(counts.shards, counts.replicas)


class Scaler:
    def __init__(
        self, config: CoordinatorConfig, transactions: Transactions, sets: ShardSets, machine: Machine
    ) -> None:
        self._config, self._sets = config, sets
        self._transactions, self._ledger = transactions, transactions.ledger
        self._machine, self._now, self._threads = machine, machine.clock.monotonic, machine.threads.apart()
        self._task: Task | None = None
        self._problem, self._is_stopped = "", False
        self.progress = 0
        # The launcher's word on why the new processes do not start.
        self.obstacle = ""

    def stop(self) -> None:
        self._is_stopped = True
        self._threads.wake()

    @property
    def _scaling(self) -> Scaling:
        return (self._ledger.catalog or Catalog()).scaling

    def status(self) -> ScalingStatus | None:
        scaling, task = self._scaling, self._task
        if not scaling.id:
            return None
        status = ScalingStatus(shards=scaling.after.shards, replicas=scaling.after.replicas, phase="starting")
        if task is not None and task.id == scaling.id:
            status = copy.deepcopy(task.status)
            status.problem = self.obstacle or self._problem
        if scaling.HasField("failure"):
            status.phase, status.problem = "giving up", scaling.failure.text
        status.id = scaling.id
        return status

    def scale(self, request: ScaleRequest) -> Operation:
        present = present_formation(self._transactions.catalog)
        before, after = Counts(shards=present.shards, replicas=present.replicas), self._wanted(request)
        if after == before:
            self._transactions.remember(request.attempt, Operation())
            return Operation()
        self._check_can_begin(after)
        scaling = Scaling(id=1 + self._machine.random.getrandbits(63), before=before, after=after)
        scaling.attempt.CopyFrom(request.attempt)
        self.obstacle = ""
        self._ledger.update(lambda catalog: _begin(catalog, scaling))
        _log.info("scaling from %s to %s", _in_words(before), _in_words(after))
        self.see_through()
        return copy.deepcopy(self._transactions.finished(request.attempt) or Operation())

    def _wanted(self, request: ScaleRequest) -> Counts:
        present, least = present_formation(self._transactions.catalog), self._config.min_replicas
        shards = request.shards if request.HasField("shards") else present.shards
        replicas = request.replicas if request.HasField("replicas") else present.replicas
        whole_number(shards, "shards", 1, MAX_SHARDS)
        whole_number(replicas, "replicas", 1, MAX_REPLICAS)
        if replicas < least:
            raise InvalidArgument(f"replicas: the cluster runs with --min-replicas {least}, got {replicas}")
        if replicas > 1 and self._config.durability == "none":
            raise InvalidArgument('replicas: they catch up from a journal, and durability is "none"')
        return Counts(shards=shards, replicas=replicas)

    def _check_can_begin(self, after: Counts) -> None:
        catalog, present = self._transactions.catalog, self._sets.present
        for spec in (table.spec for table in catalog.latest.tables):
            if spec.HasField("capacity") and catalog.latest.shards <= spec.capacity < after.shards:
                raise InvalidArgument(
                    f"table {spec.name!r} has a capacity of {spec.capacity}, which would leave some of "
                    f"{after.shards} shards none; raise it first"
                )
        # A lost shard that leads by itself could no longer be restored once it needs an election.
        if not present.watchers.has_terms:
            whole_sources(catalog, present)

    def cancel(self, error: Error, id_: int = 0) -> None:
        def mark(catalog: Catalog) -> None:
            if not catalog.scaling.id:
                raise NotFound("no scaling is under way")
            if id_ not in (0, catalog.scaling.id):
                raise NotFound("that scaling has ended, and another has begun")
            if not catalog.scaling.HasField("failure"):
                # Its client would ask again after `Unavailable`.
                status = Error.status if isinstance(error, Unavailable) else error.status
                catalog.scaling.failure.CopyFrom(Failure(status=status.value[0], text=message_of(error)))

        self._ledger.update(mark)
        self._threads.wake()

    def see_through(self) -> None:
        """Until the catalog names no scaling. If it raises, it is called again."""
        advanced_at = self._now()
        while (scaling := self._scaling).id:
            if self._is_stopped:
                raise Unanswered("the coordinator is stopping; the scaling goes on when there is one again")
            if scaling.HasField("failure"):
                self._give_up()
                continue
            progress, seconds = self.progress, _RETRY_SECONDS
            try:
                seconds = self._step(scaling)
            except (Unavailable, OSError) as error:
                self._problem = str(error)
                self._ledger.settle()
            except Exception as error:
                self._ledger.settle()
                self._cancel_if_there(error_for(error))
            if self.progress > progress:
                advanced_at = self._now()
            elif self._now() - advanced_at > (patience := patience_of(scaling.attempt)):
                why = self.obstacle or self._problem
                self._cancel_if_there(Error(f"it made no progress for {patience:g} s: {why}"))
            if self._scaling.id:
                self._threads.wait(lambda: self._is_stopped or self._scaling.HasField("failure"), seconds)
            else:
                _log.info("scaled to %s", _in_words(scaling.after))

    def _cancel_if_there(self, error: Error) -> None:
        with contextlib.suppress(NotFound):
            self.cancel(error)

    def _step(self, scaling: Scaling) -> float:
        if self._task is None or self._task.id != scaling.id:
            kind = ShardCountChange if scaling.epoch else ReplicaCountChange
            self._task, self._problem = kind(scaling, self._transactions, self._sets, self._machine), ""
        task = self._task
        before = task.progress
        try:
            seconds = task.step()
        finally:
            self.progress += task.progress - before
        self._problem = ""
        return seconds

    def _give_up(self) -> None:
        def undo(catalog: Catalog) -> None:
            scaling = catalog.scaling
            text = f"the scaling was given up, and the cluster is as it was: {scaling.failure.text}"
            add_answer(catalog, scaling.attempt, Failure(status=scaling.failure.status, text=text))
            catalog.replicas = scaling.before.replicas
            catalog.ClearField("scaling")

        _log.warning("giving the scaling up: %s", self._scaling.failure.text)
        # A shard that is away resumes at the next recheck.
        with contextlib.suppress(Error):
            self._transactions.commit_on_shards(ANSWER_SECONDS)
        self._ledger.update(undo)


def _begin(catalog: Catalog, scaling: Scaling) -> None:
    if catalog.HasField("move"):
        raise InvalidArgument(f"a replica of shard {catalog.move.shard} is moving; scale once it has arrived")
    catalog.scaling.CopyFrom(scaling)
    if not catalog.HasField("unscaled"):
        catalog.unscaled.CopyFrom(scaling.before)
    if scaling.after.shards != scaling.before.shards:
        catalog.last_epoch = catalog.scaling.epoch = (
            max(catalog.last_epoch, present_formation(catalog).epoch) + 1
        )
        if scaling.after.replicas > 1:
            catalog.scaling.groups.extend(Group() for _ in range(scaling.after.shards))
    else:
        # At once: a replica that restarts from now on is told of the others, and waits to be elected.
        add_groups(catalog)
