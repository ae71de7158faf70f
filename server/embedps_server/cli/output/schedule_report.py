"""The schedule of checkpoints, as psctl shows it."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from embedps_server.cli.output import display, printer

if TYPE_CHECKING:
    import embedps


def as_json(schedule: "embedps.CheckpointSchedule | None") -> dict[str, Any] | None:
    if schedule is None:
        return None
    last = schedule.last_success and schedule.last_success.isoformat()
    return asdict(schedule) | {"due": schedule.due.isoformat(), "last_success": last}


def summary(schedule: "embedps.CheckpointSchedule") -> str:
    last = f"the last at {schedule.last_success:%F %T} UTC" if schedule.last_success else "none yet"
    return f"{rule(schedule)}; {last}{'; FAILING' if schedule.problem else ''}"


def rule(schedule: "embedps.CheckpointSchedule") -> str:
    return f"every {display.duration(schedule.every)}, keeping {schedule.keep:,}"


def warn_if_failing(schedule: "embedps.CheckpointSchedule | None") -> None:
    if schedule and schedule.problem:
        printer.note(f"warning: the last scheduled checkpoint failed: {schedule.problem}")
