"""psctl table nearest."""

from typing import Annotated, Literal

import typer

from embedps._core.errors import NotFound
from embedps_server.cli.commands.table.transfer import TableName
from embedps_server.cli.options import AsJson
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target


@with_target
def nearest(
    target: Target,
    name: TableName,
    id_: Annotated[int, typer.Argument(metavar="ID", help="The id to compare with. It may be negative.")],
    count: Annotated[int, typer.Option("--count", min=1, metavar="N", help="How many ids to show.")] = 10,
    metric: Annotated[Literal["dot", "cosine"], typer.Option(help="How two rows are scored.")] = "dot",
    as_json: AsJson = False,
) -> None:
    """Print the ids whose rows are most like one id's. Reads the whole table, in pieces."""
    from embedps._core.ids import as_ids

    best: list[tuple[int, float]] = []
    with target.connect() as client:
        table, own = client.table(name), int(as_ids(id_))
        if own not in table:
            raise NotFound(f"table {name!r} has no row for id {id_}")
        row = table.get(own, insert=False)
        with display.progress("Searching", len(table)) as advance:
            for chunk in table.export_chunks():
                ids, scores = chunk.nearest(row, count + 1, metric)
                found = [pair for pair in zip(ids.tolist(), scores.tolist(), strict=True) if pair[0] != own]
                best = sorted(best + found, key=lambda pair: (-pair[1], pair[0]))[:count]
                advance(len(chunk.ids))
    if as_json:
        printer.print_json([{"id": each, "score": score} for each, score in best])
        return
    for each, score in best:
        printer.result(f"{each}\t{score:.6g}")
