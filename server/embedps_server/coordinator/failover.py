"""Polls every replica, and writes to the catalog what `replication.election` decides."""

import logging
import math
from collections import Counter
from collections.abc import Callable

from embedps._core.errors import Error, InvalidArgument, NotFound, Unavailable
from embedps.v1.coordinator_pb2 import PromoteReplicaReply, PromoteReplicaRequest
from embedps.v1.replication_pb2 import Group, PollRequest
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import CoordinatorConfig
from embedps_server.coordinator.grpc_shards import GrpcShards
from embedps_server.coordinator.ledger import Ledger
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Pause, Steps
from embedps_server.replication import election
from embedps_server.replication.election import Decision, Sighting
from embedps_server.replication.life import in_step

_log = logging.getLogger("embedps")

# With `election.MISSES`, a closed port means death after a third of a second, and silence after three.
_POLL_SECONDS, _ANSWER_SECONDS = 0.15, 0.9
# Disks that fill up together must not pass a shard back and forth.
_CALM_SECONDS = 10.0
_NO_GROUP = Group()


class Failover:
    """A worker for each replica, so that a silent one holds up no other."""

    def __init__(
        self,
        config: CoordinatorConfig,
        ledger: Ledger,
        shards: GrpcShards,
        can_write: Callable[[], bool],
        machine: Machine,
    ) -> None:
        self._config, self._ledger, self._shards, self._can_write = config, ledger, shards, can_write
        count = config.shard_count
        # By shard and replica. Each is written by its own worker alone.
        self.sightings = [[Sighting()] * config.replicas for _ in range(count)]
        self.failovers: Counter[int] = Counter()
        # By shard, why its last decision is not in the catalog, and when it last failed over.
        self._write_errors, self._failed_over_at = [""] * count, [-math.inf] * count
        self._clock = machine.clock
        self._threads = [machine.threads.apart() for _ in range(count)]
        self._stranded: set[int] = set()
        self._is_stopped = False

    @property
    def write_error(self) -> str:
        return max(self._write_errors)

    def start(self) -> None:
        for shard, threads in enumerate(self._threads):
            for replica in range(self._config.replicas):
                threads.start("poller", self._watch(shard, replica))

    def stop(self) -> None:
        self._is_stopped = True
        for threads in self._threads:
            threads.wake()

    def group(self, shard: int) -> Group:
        catalog = self._ledger.catalog
        return _NO_GROUP if catalog is None else catalog.groups[shard]

    def serving(self, shard: int) -> tuple[int, int] | None:
        """The term and the replica, if the shard has a primary that was last seen to lead."""
        group = self.group(shard)
        leads = election.leads(group, self.sightings[shard][group.primary.replica])
        return (group.term, group.primary.replica) if leads else None

    def eligible(self, shard: int) -> list[int]:
        catalog = self._ledger.catalog
        return election.eligible(
            self.group(shard), self.sightings[shard], bool(catalog and catalog.latest.revision)
        )

    def is_stranded(self, shard: int) -> bool:
        """Whether only the return of a replica, or an operator, can give it a primary."""
        sightings = self.sightings[shard]
        is_known = all(each.answer is not None or each.is_down for each in sightings)
        return is_known and not self.eligible(shard)

    def _watch(self, shard: int, replica: int) -> Steps:
        told = self.group(shard)
        while not self._is_stopped:
            yield Pause(lambda: self._is_stopped or self.group(shard) != told, _POLL_SECONDS)  # noqa: B023
            if (catalog := self._ledger.catalog) is not None and not self._is_stopped:
                told = catalog.groups[shard]
                self._poll(catalog, shard, replica)
                try:
                    self._decide(shard)
                except Exception as error:
                    if not self._write_errors[shard]:
                        _log.error("shard %d: the catalog cannot be changed: %s", shard, error)
                    self._write_errors[shard] = str(error)

    def _poll(self, catalog: Catalog, shard: int, replica: int) -> None:
        config, sightings, group = self._config, self.sightings[shard], catalog.groups[shard]
        order = PollRequest(
            cluster=catalog.latest.cluster,
            shard=shard,
            replica=replica,
            group=group,
            addresses=[each.address for each in self._shards.addresses[shard :: config.shard_count]],
            down=[number for number, each in enumerate(sightings) if each.is_down],
            min_replicas=config.min_replicas,
        )
        last = sightings[replica]
        if group.primary.replica == replica and last.answer is not None and not last.answer.cluster:
            order.latest.CopyFrom(catalog.latest)
        try:
            seat = replica * config.shard_count + shard
            sightings[replica] = Sighting(self._shards.ask(seat, "Poll", order, _ANSWER_SECONDS))
        except Error as error:
            sightings[replica] = Sighting(last.reply, last.misses + 1, str(error))

    def _decision(self, catalog: Catalog, shard: int) -> Decision | None:
        is_calm = self._clock.monotonic() - self._failed_over_at[shard] >= _CALM_SECONDS
        sightings = list(self.sightings[shard])
        return election.decide(catalog.groups[shard], sightings, catalog.latest.revision > 0, is_calm)

    def _decide(self, shard: int) -> None:
        catalog = self._ledger.catalog
        if self._is_stopped or catalog is None:
            return
        if self._decision(catalog, shard) is not None and self._can_write():
            self._carry_out(shard, lambda latest: self._decision(latest, shard))
        self._write_errors[shard] = ""
        if not self.is_stranded(shard):
            self._stranded.discard(shard)
        elif shard not in self._stranded:
            self._stranded.add(shard)
            _log.warning("shard %d: no replica that is in step answers, so it waits for one", shard)

    def _carry_out(self, shard: int, decide: Callable[[Catalog], Decision | None]) -> None:
        made: list[tuple[Group, Decision]] = []

        def edit(catalog: Catalog) -> None:
            if (decision := decide(catalog)) is not None:
                made.append((self.group(shard), decision))
                catalog.groups[shard].CopyFrom(decision.group)

        self._ledger.update(edit)
        self._threads[shard].wake()
        for before, (group, cause) in made:
            if not cause:
                was, now = ({member.replica for member in in_step(each)} for each in (before, group))
                level = logging.INFO if now >= was else logging.WARNING
                _log.log(level, "shard %d: in step are now replicas %s", shard, sorted(now))
            elif before.term:
                self.failovers[shard] += 1
                self._failed_over_at[shard] = self._clock.monotonic()
                text = "shard %d fails over to replica %d, in term %d: %s"
                _log.warning(text, shard, group.primary.replica, group.term, cause)

    def promote(self, request: PromoteReplicaRequest) -> PromoteReplicaReply:
        shard, config = request.shard, self._config
        if shard >= config.shard_count or request.replica >= config.replicas:
            raise NotFound(
                f"there are shards 0 to {config.shard_count - 1}, with replicas 0 to {config.replicas - 1}"
            )
        self._ledger.settle()
        self._carry_out(shard, lambda catalog: self._promotion(catalog.groups[shard], request))
        return PromoteReplicaReply(replica=self.group(shard).primary.replica, term=self.group(shard).term)

    def _promotion(self, group: Group, request: PromoteReplicaRequest) -> Decision | None:
        shard, sightings = request.shard, list(self.sightings[request.shard])
        safe = self.eligible(shard)
        answering = [replica for replica, each in enumerate(sightings) if each.answer is not None]
        if request.HasField("replica"):
            replica = request.replica
        elif group.primary.replica in safe or not answering:
            replica = group.primary.replica
        else:
            replica = election.furthest(safe or answering, sightings)
        name = f"replica {replica} of shard {shard}"
        if (answer := sightings[replica].answer) is None:
            raise Unavailable(f"{name} does not answer")
        if replica in safe:
            is_primary = (group.primary.replica, group.process) == (replica, answer.process)
            return (
                None
                if is_primary
                else Decision(election.elect(group, replica, sightings), "an operator asked for it")
            )
        if safe or not self.is_stranded(shard):
            raise Unavailable(f"{name} is not in step yet, and another replica may be")
        if not request.accept_loss:
            lacks = "it may lack acknowledged changes" if answer.cluster else "it has no rows at all"
            raise InvalidArgument(
                f"{name} is not in step: {lacks}, and the other replicas would be made like it"
            )
        return Decision(election.elect(group, replica, sightings), "an operator promoted it, out of step")
