"""psctl checkpoint create, list, restore, delete and schedule."""

import json
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from embedps._core.errors import DataLoss, InvalidArgument, NotFound
from embedps_server.cli.groups import command_group
from embedps_server.cli.options import AsJson, Yes, parse_seconds
from embedps_server.cli.output import display, printer, schedule_report
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    import embedps

app = command_group("Save and restore tables, with their optimizer state.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The checkpoint's name.")]
Tables = Annotated[
    list[str] | None,
    typer.Option("--table", "-t", metavar="TABLE", help="Only this table; may be repeated. Default: all."),
]


def _report(checkpoint: "embedps.Checkpoint") -> dict[str, Any]:
    return asdict(checkpoint) | {"created": checkpoint.created.isoformat()}


def _contents(tables: list[str], rows: int) -> str:
    return f"{display.counted(len(tables), 'table')}, {display.counted(rows, 'row')}"


def _find(client: "embedps.Client", name: str) -> "embedps.Checkpoint | None":
    """None if a damaged checkpoint prevents listing, which must not prevent restoring or deleting."""
    from embedps._core.checks import checked_name

    checked_name(name, "checkpoint")
    try:
        return next(each for each in client.checkpoints() if each.name == name)
    except DataLoss:
        return None
    except StopIteration:
        raise NotFound(f"no checkpoint {name!r}; see psctl checkpoint list") from None


@app.command()
@with_target
def create(
    target: Target,
    name: Name,
    tables: Tables = None,
    metadata: Annotated[
        str, typer.Option(metavar="JSON", help="A JSON object to keep with it, such as '{\"step\": 100}'.")
    ] = "{}",
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace a checkpoint of this name, once the new one is complete."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Save tables in the cluster's checkpoint folder, while training goes on."""
    try:
        notes = json.loads(metadata)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f'--metadata: expected a JSON object such as {{"step": 100}}: {error}'
        ) from None
    with target.connect(transport="grpc") as client, display.progress("Saving"):
        saved = client.checkpoint(name, tables or None, notes, overwrite)
    if as_json:
        printer.print_json(_report(saved))
    else:
        contents = _contents(saved.tables, saved.rows)
        printer.result(f"saved checkpoint {name!r}: {contents}, {display.size(saved.bytes)}")


@app.command("list")
@with_target
def list_(target: Target, as_json: AsJson = False) -> None:
    """List the checkpoints, oldest first."""
    with target.connect(transport="grpc") as client:
        checkpoints = client.checkpoints()
    if as_json:
        printer.print_json(list(map(_report, checkpoints)))
        return
    display.print_table(
        ["CHECKPOINT", "CREATED (UTC)", "ROWS", "SIZE", "TABLES", "METADATA"],
        (
            [
                each.name,
                f"{each.created:%Y-%m-%d %H:%M:%S}",
                display.number(each.rows),
                display.size(each.bytes),
                _shortened(", ".join(each.tables)),
                _shortened(json.dumps(each.metadata, ensure_ascii=False) if each.metadata else ""),
            ]
            for each in checkpoints
        ),
    )


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


@app.command()
@with_target
def restore(
    target: Target,
    name: Name,
    tables: Tables = None,
    yes: Yes = False,
    as_json: AsJson = False,
    as_name: Annotated[
        str | None,
        typer.Option(
            "--as",
            metavar="NEW",
            help="Restore a single --table under this name, and leave the original alone.",
        ),
    ] = None,
) -> None:
    """Replace or create tables from a checkpoint. It is verified first, and fits any number of shards."""
    if as_name is not None and len(tables or ()) != 1:
        raise InvalidArgument("--as needs exactly one --table")
    with target.connect(transport="grpc") as client:
        checkpoint = _find(client, name)
        live = [table.name for table in client.tables()] if as_name is None else []
        wanted = tables or (checkpoint.tables if checkpoint else live)
        if replaced := ", ".join(repr(table) for table in live if table in wanted):
            printer.confirm(f"Replace the present rows of {replaced} by checkpoint {name!r}?", yes)
        with display.progress("Restoring"), warnings.catch_warnings(action="ignore"):
            restored = client.restore(name, tables or None, as_name=as_name)
    if as_json:
        printer.print_json({"name": name, **asdict(restored)})
    else:
        what = f"checkpoint {name!r}" + (f" as table {as_name!r}" if as_name else "")
        printer.result(f"restored {what}: {_contents(restored.tables, restored.rows)}")
    for table, text in restored.changed.items():
        printer.note(f"warning: table {table!r} got the checkpoint's spec: now {text}")
    if restored.dropped:
        dropped = display.counted(restored.dropped, "row")
        printer.note(f"warning: shards had no room for {dropped}, and left out the least recently used")


@app.command()
@with_target
def delete(target: Target, name: Name, yes: Yes = False, as_json: AsJson = False) -> None:
    """Remove a checkpoint's files. The live tables stay."""
    with target.connect(transport="grpc") as client:
        checkpoint = _find(client, name)
        contents = f" ({_contents(checkpoint.tables, checkpoint.rows)})" if checkpoint else ""
        printer.confirm(f"Delete checkpoint {name!r}{contents}?", yes)
        client.delete_checkpoint(name)
    if as_json:
        printer.print_json({"deleted": name})
    else:
        printer.result(f"deleted checkpoint {name!r}")


@app.command()
@with_target
def schedule(
    target: Target,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="How often to save all tables, such as 15m, 1h or 1d.")
    ] = None,
    keep: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="How many scheduled checkpoints to keep. Default: as before, at first 24."
        ),
    ] = None,
    off: Annotated[bool, typer.Option("--off", help="End the schedule. Its checkpoints stay.")] = False,
    as_json: AsJson = False,
) -> None:
    """Have the cluster write checkpoints by itself. Without options, show how that is going."""
    seconds, is_given = parse_seconds(every, "--every"), (every, keep) != (None, None)
    if off and is_given:
        raise InvalidArgument("--off goes with neither --every nor --keep")
    with target.connect(transport="grpc") as client:
        if off:
            client.unschedule_checkpoints()
        elif is_given:
            client.schedule_checkpoints(seconds, keep)
        now = client.checkpoint_schedule()
    if as_json:
        printer.print_json(schedule_report.as_json(now))
    elif now is None:
        printer.result("no checkpoints are scheduled")
    else:
        last = f"{now.last_success:%F %T} UTC, {now.last_name}" if now.last_success else "none yet"
        display.print_fields(
            {"Schedule": schedule_report.rule(now), "Last": last, "Next": f"{now.due:%F %T} UTC"}
        )
    schedule_report.warn_if_failing(now)
