"""What the two kinds of scaling have in common."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from embedps._core.errors import Error, Unavailable
from embedps.v1.coordinator_pb2 import Operation, ScalingStatus
from embedps.v1.shard_pb2 import GetStatusRequest, ShardStatus
from embedps.v1.storage_pb2 import Catalog, Scaling
from embedps_server.coordinator.scaling.room import bytes_by_shard, check_room, check_whole
from embedps_server.coordinator.shard_sets import ShardSet, ShardSets
from embedps_server.coordinator.transactions import Transactions, add_answer
from embedps_server.machine.machine import Machine

ANSWER_SECONDS = 2.0


def answers_of(answers: Mapping[int, Any]) -> dict[int, Any]:
    """Raises if any is an error: first one that asking again would not cure."""
    errors = [each for each in answers.values() if isinstance(each, Error)]
    if errors:
        raise next((each for each in errors if not isinstance(each, Unavailable)), errors[0])
    return dict(answers)


def whole_sources(catalog: Catalog, shards: ShardSet) -> list[ShardStatus]:
    """Their statuses, if all answer and have their rows."""
    if not catalog.latest.revision:
        return []
    answers = shards.calls.ask_primaries("GetStatus", GetStatusRequest(), ANSWER_SECONDS)
    check_whole(sources := list(answers_of(answers).values()))
    return sources


class Task:
    """All that must outlast the coordinator is in the catalog, so a new one goes on with a new `Task`."""

    def __init__(
        self, scaling: Scaling, transactions: Transactions, sets: ShardSets, machine: Machine
    ) -> None:
        self.id, self._after, self._now = scaling.id, scaling.after, machine.clock.monotonic
        self._transactions, self._ledger, self._sets = transactions, transactions.ledger, sets
        self.status = ScalingStatus(
            shards=self._after.shards, replicas=self._after.replicas, phase="starting"
        )
        # Grows whenever it comes nearer to its end.
        self.progress = 0
        # Estimates, by new shard, once there is known to be room.
        self._sizes: list[int] | None = None
        self._started: set[int] = set()
        self._received: dict[tuple[int, int], int] = {}

    def step(self) -> float:
        """Returns the seconds until the next. An error other than `Unavailable` ends the scaling."""
        raise NotImplementedError

    def _check_room(self, new: ShardSet, seats: Iterable[int]) -> None:
        """It waits for their processes."""
        catalog = self._transactions.catalog
        sources = whole_sources(catalog, self._sets.present)
        self.status.rows = sum(table.rows for source in sources for table in source.tables)
        request = GetStatusRequest(tables=[0], free_room=True)
        answers = new.calls.ask_all("GetStatus", dict.fromkeys(seats, request), ANSWER_SECONDS)
        for seat, status in answers.items():
            if not isinstance(status, Error) and status.epoch != new.epoch:
                answers[seat] = Unavailable(f"{new.address(seat).address} is a shard of epoch {status.epoch}")
        started = {seat for seat, status in answers.items() if not isinstance(status, Error)}
        self.progress += len(started - self._started)
        self._started |= started
        sizes = bytes_by_shard(sources, self._after.shards)
        check_room(sizes, answers_of(answers), catalog.durable)
        self._sizes, self.status.phase = sizes, "copying"

    def _lagging(self, shards: ShardSet, first: int) -> dict[tuple[int, int], int]:
        """Of the replicas from number `first` on, those out of step, with the bytes that they have got."""
        lagging = {}
        for view in map(shards.watchers.view, range(shards.count * shards.watchers.has_terms)):
            members = {member.replica for member in view.group.in_step}.intersection(view.eligible)
            for replica in set(range(first, self._after.replicas)) - members:
                reply = view.sightings[replica].reply if replica < len(view.sightings) else None
                lagging[view.shard, replica] = reply.received if reply else 0
        self.progress += any(size > self._received.get(key, 0) for key, size in lagging.items())
        self._received |= lagging
        return lagging

    def _check_wanted(self, catalog: Catalog) -> None:
        if catalog.scaling.id != self.id or catalog.scaling.HasField("failure"):
            raise Unavailable("the scaling is being given up")

    def _edit(self, edit: Callable[[Catalog], None]) -> None:
        def checked(catalog: Catalog) -> None:
            self._check_wanted(catalog)
            edit(catalog)

        self._ledger.update(checked)


def finish(catalog: Catalog, result: Operation) -> None:
    add_answer(catalog, catalog.scaling.attempt, result)
    catalog.ClearField("scaling")


def names_of(lagging: Iterable[tuple[int, int]]) -> str:
    return ", ".join(f"replica {replica} of shard {shard}" for shard, replica in sorted(lagging)[:3])
