"""Writes to the catalog what `replication` decides for one epoch's shards."""

import logging
import math
from collections import Counter
from collections.abc import Callable

from embedps._core.errors import InvalidArgument, NotFound, Unavailable
from embedps.v1.coordinator_pb2 import PromoteReplicaReply, PromoteReplicaRequest
from embedps.v1.storage_pb2 import Catalog, Move
from embedps_server.coordinator.epochs import groups_of, wanted_shape
from embedps_server.coordinator.ledger import Ledger
from embedps_server.coordinator.watchers import View, Watchers
from embedps_server.machine.machine import Machine
from embedps_server.replication import election
from embedps_server.replication.election import Decision
from embedps_server.replication.life import in_step
from embedps_server.replication.reshaping import reshape

_log = logging.getLogger("embedps")

# Disks that fill up together must not pass a shard back and forth.
_CALM_SECONDS = 10.0


class Failover:
    def __init__(
        self, ledger: Ledger, watchers: Watchers, can_write: Callable[[], bool], machine: Machine
    ) -> None:
        self._ledger, self._watchers = ledger, watchers
        self._can_write, self._clock = can_write, machine.clock
        self.failovers: Counter[int] = Counter()
        # By shard, why its last decision is not in the catalog, and when it last failed over.
        self._write_errors, self._failed_over_at = [""] * watchers.count, [-math.inf] * watchers.count
        self._stranded: set[int] = set()
        watchers.after_poll = self._after_poll

    @property
    def write_error(self) -> str:
        return max(self._write_errors)

    def serving(self, shard: int) -> tuple[int, int] | None:
        """The term and the replica, if the shard has a primary that was last seen to lead."""
        if not self._watchers.has_terms:
            return 0, 0
        view = self._watchers.view(shard)
        return (view.group.term, view.group.primary.replica) if view.is_served else None

    def _after_poll(self, shard: int) -> None:
        try:
            self._decide(shard)
        except Exception as error:
            if not self._write_errors[shard]:
                _log.error("shard %d: the catalog cannot be changed: %s", shard, error)
            self._write_errors[shard] = str(error)

    def _decision(self, catalog: Catalog, view: View) -> Decision | None:
        is_calm = self._clock.monotonic() - self._failed_over_at[view.shard] >= _CALM_SECONDS
        wanted = wanted_shape(catalog, self._watchers.epoch, view.shard)
        decision = election.decide(view.group, view.sightings, view.has_rows, is_calm)
        return decision or reshape(view.group, view.sightings, wanted)

    def _decide(self, shard: int) -> None:
        catalog = self._ledger.catalog
        if self._watchers.is_stopped or catalog is None:
            return
        view = self._watchers.view(shard, catalog)
        if self._decision(catalog, view) is not None and self._can_write():
            self._carry_out(shard, self._decision)
        self._write_errors[shard] = ""
        # Heirs are silent until they have started.
        if not (view.is_stranded and view.has_rows):
            self._stranded.discard(shard)
        elif shard not in self._stranded:
            self._stranded.add(shard)
            _log.warning("shard %d: no replica that is in step answers, so it waits for one", shard)

    def _carry_out(self, shard: int, decide: Callable[[Catalog, View], Decision | None]) -> None:
        made: list[tuple[View, Decision]] = []

        def edit(catalog: Catalog) -> None:
            groups, view = groups_of(catalog, self._watchers.epoch), self._watchers.view(shard)
            if groups and (decision := decide(catalog, view)) is not None:
                made.append((view, decision))
                groups[shard].CopyFrom(decision.group)
                if decision.has_moved:
                    catalog.move.stage = Move.DONE
                elif view.group.HasField("moving") and not decision.group.HasField("moving"):
                    catalog.ClearField("move")

        self._ledger.update(edit)
        for before, decision in made:
            self._report(before, decision)
            self._watchers.dismiss_primary(before)

    def _report(self, before: View, decision: Decision) -> None:
        shard, (group, cause, is_planned, _) = before.shard, decision
        if not cause:
            was, now = ({member.replica for member in in_step(each)} for each in (before.group, group))
            level = logging.INFO if now >= was else logging.WARNING
            _log.log(level, "shard %d: in step are now replicas %s", shard, sorted(now))
        elif is_planned or group.replicas == 1:
            _log.info(
                "shard %d: replica %d leads term %d: %s", shard, group.primary.replica, group.term, cause
            )
        elif before.group.term:
            self.failovers[shard] += 1
            self._failed_over_at[shard] = self._clock.monotonic()
            text = "shard %d fails over to replica %d, in term %d: %s"
            _log.warning(text, shard, group.primary.replica, group.term, cause)

    def promote(self, request: PromoteReplicaRequest) -> PromoteReplicaReply:
        watchers, shard = self._watchers, request.shard
        if not watchers.has_terms:
            raise NotFound("each shard has a single replica, so there is none to promote")
        if shard >= watchers.count:
            raise NotFound(f"there are shards 0 to {watchers.count - 1}")
        self._ledger.settle()
        self._carry_out(shard, lambda _catalog, view: _promotion(view, request))
        group = watchers.view(shard).group
        return PromoteReplicaReply(replica=group.primary.replica, term=group.term)


def _promotion(view: View, request: PromoteReplicaRequest) -> Decision | None:
    group, sightings, safe = view.group, view.sightings, view.eligible
    if request.replica >= len(sightings):
        raise NotFound(f"shard {view.shard} has replicas 0 to {len(sightings) - 1}")
    answering = [replica for replica, each in enumerate(sightings) if each.answer is not None]
    if request.HasField("replica"):
        replica = request.replica
    elif group.primary.replica in safe or not answering:
        replica = group.primary.replica
    else:
        replica = election.furthest(safe or answering, sightings)
    name = f"replica {replica} of shard {view.shard}"
    if (answer := sightings[replica].answer) is None:
        raise Unavailable(f"{name} does not answer")
    if replica in safe:
        if (group.primary.replica, group.process) == (replica, answer.process):
            return None
        return Decision(
            election.elect(group, replica, sightings), "it was asked to take over", is_planned=True
        )
    if safe or not view.is_stranded:
        raise Unavailable(f"{name} is not in step yet, and another replica may be")
    if not request.accept_loss:
        lacks = "it may lack acknowledged changes" if answer.cluster else "it has no rows at all"
        raise InvalidArgument(f"{name} is not in step: {lacks}, and the other replicas would be made like it")
    return Decision(election.elect(group, replica, sightings), "an operator promoted it, out of step")
