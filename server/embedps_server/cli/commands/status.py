"""psctl status."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from embedps_server.cli.commands.scale import describe
from embedps_server.cli.options import AsJson
from embedps_server.cli.output import display, printer, schedule_report
from embedps_server.cli.output.problems import require_healthy, state_of
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    import embedps

_COUNTS = ("rows", "bytes", "memory_budget", "snapshots", "longest_stall")


def _shard_report(shard: "embedps.ShardStatus") -> dict[str, Any]:
    report = asdict(shard) | {"state": state_of(shard)}
    del report["transport"]  # That of this command, which says nothing about a trainer's.
    return report if shard.pid else report | dict.fromkeys(_COUNTS)


def _print_replicas(shards: Sequence["embedps.ShardStatus"]) -> None:
    printer.result("")
    display.print_table(
        ["SHARD", "REPLICA", "ROLE", "LAG", "ADDRESS", "NODE", "PID"],
        (
            [
                shard.index,
                replica.index,
                replica.role,
                display.number(replica.lag if replica.pid else None),
                replica.address or "-",
                replica.node or "-",
                replica.pid or "-",
            ]
            for shard in shards
            for replica in shard.replicas
        ),
    )


@with_target
def status(target: Target, as_json: AsJson = False) -> None:
    """Show the coordinator, the shards and their replicas. Exits with 3 if any is not healthy."""
    with target.connect(transport="grpc") as client:
        cluster = client.status()
    coordinator, shards = cluster.coordinator, list(map(_shard_report, cluster.shards))
    schedule = cluster.checkpoint_schedule
    if as_json:
        report = {"healthy": cluster.healthy, "coordinator": asdict(coordinator), "shards": shards}
        scaling = cluster.scaling and asdict(cluster.scaling)
        printer.print_json(
            report | {"checkpoint_schedule": schedule_report.as_json(schedule), "scaling": scaling}
        )
    else:
        serving = f"process {coordinator.pid}, durability {coordinator.durability}"
        tables = {name for shard in cluster.shards for name in shard.tables}
        display.print_fields(
            {
                "Coordinator": f"{coordinator.address}, {serving if coordinator.pid else 'down'}",
                **({"Standbys": ", ".join(coordinator.standbys)} if coordinator.standbys else {}),
                "Shards": f"{sum(shard.healthy for shard in cluster.shards)} of {len(shards)} healthy",
                "Tables": len(tables),
                **({"Checkpoints": schedule_report.summary(schedule)} if schedule else {}),
                **({"Scaling": describe(cluster.scaling)} if cluster.scaling else {}),
            }
        )
        printer.result("")
        display.print_table(
            ["SHARD", "STATE", "ADDRESS", "NODE", "PID", "ROWS", "MEMORY", "BUDGET"],
            (
                [
                    shard["index"],
                    shard["state"],
                    shard["address"],
                    shard["node"] or "-",
                    shard["pid"] or "-",
                    display.number(shard["rows"]),
                    display.size(shard["bytes"]),
                    display.size(shard["memory_budget"]),
                ]
                for shard in shards
            ),
        )
        if any(len(shard.replicas) > 1 for shard in cluster.shards):
            _print_replicas(cluster.shards)
    schedule_report.warn_if_failing(schedule)
    require_healthy(cluster)
