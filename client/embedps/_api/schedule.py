"""The schedule of checkpoints, as callers give it and see it."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from embedps._api.checkpoint import time_from
from embedps._core.checks import real_number, whole_number
from embedps._core.errors import InvalidArgument
from embedps.v1.coordinator_pb2 import Cluster, ScheduleCheckpointsRequest

MOST_KEPT = 1000


@dataclass(frozen=True)
class CheckpointSchedule:
    """A checkpoint `every` so many seconds, of which `keep` stay. The next try is `due` then, in UTC.

    `last_name` was completed at `last_success`. If the last try failed, `problem` says why.
    """

    every: float
    keep: int
    due: datetime
    last_name: str | None
    last_success: datetime | None
    problem: str


def schedule_from(cluster: Cluster) -> CheckpointSchedule | None:
    if not cluster.HasField("checkpoint_schedule"):
        return None
    told = cluster.checkpoint_schedule
    name, success = (told.last_name, time_from(told.last_created)) if told.last_name else (None, None)
    return CheckpointSchedule(told.every, told.keep, time_from(told.due), name, success, told.problem)


def schedule_request(every: float | timedelta | None, keep: int | None) -> ScheduleCheckpointsRequest:
    if every is None and keep is None:
        raise InvalidArgument("give every, keep or both; unschedule_checkpoints() turns the schedule off")
    seconds = every.total_seconds() if isinstance(every, timedelta) else every
    return ScheduleCheckpointsRequest(
        every=None if seconds is None else real_number(seconds, "every, in seconds", 1),
        keep=None if keep is None else whole_number(keep, "keep", 1, MOST_KEPT),
    )
