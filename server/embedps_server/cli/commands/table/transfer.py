"""psctl table export and import."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli.options import AsJson, TableName, Yes
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    import embedps


def _cursor(since: str) -> str:
    from embedps._export.cursors import PREFIX
    from embedps_server.readers.parquet_source import header_of

    if not os.path.exists(since):
        if since.startswith(PREFIX):
            return since
        raise InvalidArgument(f"--since: there is no file {since}, and it is no cursor either")
    if not os.path.isfile(since):
        raise InvalidArgument(f"--since: {since} is not a file")
    if cursor := (header_of(Path(since)) or {}).get("cursor"):
        return str(cursor)
    raise InvalidArgument(f"--since: {since} is not an embedps export, so it has no cursor")


@with_target
def export(
    target: Target,
    name: TableName,
    path: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False, help="The Parquet file to write.")],
    since: Annotated[
        str | None,
        typer.Option(
            metavar="CURSOR|FILE",
            help="Write only what changed after an earlier export: give its file, or its cursor.",
        ),
    ] = None,
    dtype: Annotated[
        Literal["float32", "float16", "int8"],
        typer.Option(help="The precision of the values. int8 has a scale and an offset for each row."),
    ] = "float32",
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Write a table's rows to Parquet, while training goes on. The file appears once it is complete."""
    from embedps._core.non_finite import NonFiniteRows
    from embedps._export.parquet import write_export

    if path.exists() and not path.is_file():
        raise InvalidArgument(f"{path} is not a regular file, and an export would take its place")
    done: dict[str, Any] = {"table": name, "path": str(path), "full": since is None, "rows": 0, "erased": 0}
    non_finite = NonFiniteRows()
    with target.connect() as client:
        table = client.table(name)
        chunks = table.export_chunks(None if since is None else _cursor(since), dtype=dtype)
        if path.exists():
            printer.confirm(f"{path} exists. Replace it?", yes)
        with display.progress("Exporting", len(table) if since is None else None) as advance:

            def tallied() -> Iterator["embedps.Rows"]:
                for chunk in chunks:
                    yield chunk
                    non_finite.add(chunk.ids, chunk.values)
                    done["rows"] += len(chunk.ids)
                    done["erased"] += len(chunk.erased)
                    done["cursor"] = chunk.cursor
                    advance(len(chunk.ids))

            write_export(path, tallied())
    if non_finite.count:
        printer.note(f"warning: {non_finite}; no table will import this file")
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
        Path,
        typer.Argument(
            metavar="PATH",
            exists=True,
            help="Parquet or a folder of it, .npy, .npz, .safetensors, .pt, or word vectors as .txt or .vec.",
        ),
    ],
    id_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column or array with the ids. Default: 'id', or the only one of integers.",
        ),
    ] = None,
    embedding_column: Annotated[
        str | None,
        typer.Option(
            "--embedding-column",
            "--tensor",
            metavar="NAME",
            help="The column or array with the rows. Default: 'embedding', or the only one that fits.",
        ),
    ] = None,
    row_numbers: Annotated[
        bool, typer.Option("--row-numbers", help="Take the numbers of a matrix's rows as their ids.")
    ] = False,
    salt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="The salt with which words are hashed to ids, as in embedps.hash_ids."
        ),
    ] = None,
    create: Annotated[
        bool, typer.Option("--create", help="If there is no such table, make one to fit.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Also remove the rows that PATH does not have.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check everything, change nothing.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Put rows from a file into a table. It may be an export or another program's, and is checked first."""
    from embedps_server.cli.commands.table.importing import checked_import, create_to_fit, open_source
    from embedps_server.readers.sources import Choices

    with target.connect() as client, contextlib.ExitStack() as undo:
        is_new = create and all(each.name != name for each in client.tables())
        table = None if is_new else client.table(name)
        source = open_source(path, Choices(id_column, embedding_column, row_numbers, salt))
        contents = source.contents
        if replace and contents.is_delta:
            raise InvalidArgument(
                f"{path} is a delta, so --replace would remove every row that had not changed"
            )
        if table is None:
            # It gets another name if it is only there to be checked against.
            table = create_to_fit(
                client, f"dry-run-{secrets.token_hex(8)}" if dry_run else name, path, source
            )
            undo.callback(client.drop_table, table.name)
        with checked_import(client, table, source, replace) as job:
            if not dry_run:
                undo.pop_all()
                if replace and (job.removed or job.overwritten):
                    doomed = display.counted(job.removed + job.overwritten, "row")
                    printer.confirm(f"Replace the {doomed} of table {name!r}?", yes)
                job.apply()
    counts = {"added": job.added, "overwritten": job.overwritten, "removed": job.removed}
    rows, repeated = job.added + job.overwritten, contents.rows - job.added - job.overwritten
    if repeated:
        printer.note(f"warning: skipping {display.counted(repeated, 'row')} whose id comes again later")
    if as_json:
        columns = {"id_column": contents.id_column, "embedding_column": contents.embedding_column}
        printer.print_json(
            {"table": name, "rows": rows, **counts, "repeated": repeated, **columns, "dry_run": dry_run}
            | ({"created": is_new} if create else {})
        )
        return
    printer.result(
        f"{'would import' if dry_run else 'imported'} {display.counted(rows, 'row')} "
        f"into {'new ' * is_new}table {name!r}"
        f" (columns {contents.id_column!r} and {contents.embedding_column!r}): "
        + ", ".join(f"{count:,} {what}" for what, count in counts.items())
    )
