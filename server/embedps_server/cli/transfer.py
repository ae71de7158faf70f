"""psctl table export and import."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..cluster.errors import invalid
from . import display, printer
from .options import AsJson, Yes
from .target import Target, with_target

if TYPE_CHECKING:
    import embedps

TableName = Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")]


def _cursor(since: str) -> str:
    from .parquet_source import header_of

    if not os.path.isfile(since):
        return since
    if cursor := (header_of(Path(since)) or {}).get("cursor"):
        return str(cursor)
    raise invalid(f"--since: {since} is not an embedps export, so it has no cursor")


@with_target
def export(
    target: Target,
    name: TableName,
    path: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False, help="The Parquet file to write.")],
    since: Annotated[
        str | None,
        typer.Option(metavar="CURSOR|FILE", help="Only what changed after this cursor or earlier export."),
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Write a table's rows to Parquet, while training goes on. The file appears once it is complete."""
    from embedps._parquet import write_export

    if path.exists() and not path.is_file():
        raise invalid(f"{path} is not a regular file, and an export would take its place")
    done: dict[str, Any] = {"table": name, "path": str(path), "full": since is None, "rows": 0, "erased": 0}
    with target.connect() as client:
        table = client.table(name)
        chunks = table.export_chunks(None if since is None else _cursor(since))
        if path.exists():
            printer.confirm(f"{path} exists. Replace it?", yes)
        with display.progress("Exporting", len(table) if since is None else None) as advance:

            def tallied() -> Iterator["embedps.Rows"]:
                for chunk in chunks:
                    yield chunk
                    done["rows"] += len(chunk.ids)
                    done["erased"] += len(chunk.erased)
                    done["cursor"] = chunk.cursor
                    advance(len(chunk.ids))

            write_export(path, tallied())
    done["bytes"] = path.stat().st_size
    if as_json:
        printer.print_json(done)
        return
    erasures = "" if since is None else f" and {display.counted(done['erased'], 'erasure')}"
    printer.result(
        f"exported {display.counted(done['rows'], 'row')}{erasures} to {path} ({display.size(done['bytes'])})"
    )
    printer.result(f"cursor {done['cursor']}")


@with_target
def import_(
    target: Target,
    name: TableName,
    path: Annotated[
        Path, typer.Argument(metavar="PATH", exists=True, help="A Parquet file, or a folder of parts.")
    ],
    id_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: 'id', or the only column of integers.")
    ] = None,
    embedding_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Default: 'embedding', or the only column of float lists."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Also remove the rows that PATH does not have.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check everything, change nothing.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Put rows from an export, a delta, or other Parquet into a table. Checks all of it first."""
    from .importing import checked_import
    from .parquet_source import Source

    with target.connect() as client:
        table = client.table(name)
        source = Source(path, table.spec, id_column, embedding_column)
        if replace and source.is_delta:
            raise invalid(f"{path} is a delta, so --replace would remove every row that had not changed")
        with checked_import(client, table, source, replace) as job:
            if not dry_run:
                if replace and (job.removed or job.overwritten):
                    doomed = display.counted(job.removed + job.overwritten, "row")
                    printer.confirm(f"Replace the {doomed} of table {name!r}?", yes)
                job.apply()
    counts = {"added": job.added, "overwritten": job.overwritten, "removed": job.removed}
    rows, repeated = job.added + job.overwritten, source.rows - job.added - job.overwritten
    if repeated:
        printer.note(f"warning: skipping {display.counted(repeated, 'row')} whose id comes again later")
    if as_json:
        columns = {"id_column": source.id_column, "embedding_column": source.embedding_column}
        printer.print_json(
            {"table": name, "rows": rows, **counts, "repeated": repeated, **columns, "dry_run": dry_run}
        )
        return
    printer.result(
        f"{'would import' if dry_run else 'imported'} {display.counted(rows, 'row')} into table {name!r}"
        f" (columns {source.id_column!r} and {source.embedding_column!r}): "
        + ", ".join(f"{count:,} {what}" for what, count in counts.items())
    )
