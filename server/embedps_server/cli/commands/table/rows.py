"""psctl table get, hottest and nearest."""

from typing import Annotated, Literal

import typer

from embedps._core.errors import NotFound
from embedps_server.cli.options import AsJson, TableName
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target

Count = Annotated[int, typer.Option("--count", min=1, metavar="N", help="How many ids to show.")]


@with_target
def get(
    target: Target,
    name: TableName,
    ids: Annotated[list[int], typer.Argument(metavar="ID", help="One or more ids. They may be negative.")],
    as_json: AsJson = False,
) -> None:
    """Print the rows of some ids. Creates none, and leaves the order of eviction as it is."""
    import numpy as np

    from embedps._core.non_finite import NonFiniteRows

    with target.connect() as client:
        table = client.table(name)
        found, values = table.contains(ids).tolist(), table.get(ids, insert=False)
    non_finite = NonFiniteRows()
    # As objects, so that ids from 2**63 up are named as they were given.
    non_finite.add(np.array(ids, dtype=object), values)
    if non_finite.count:
        printer.note(f"warning: {non_finite}")
    rows = list(zip(ids, found, values, strict=True))
    if as_json:
        printer.print_json(
            [{"id": id_, "embedding": row.tolist() if present else None} for id_, present, row in rows]
        )
        return
    for id_, present, row in rows:
        printer.result(f"{id_}\t{' '.join(np.ravel(row).astype(str)) if present else 'absent'}")


@with_target
def hottest(
    target: Target,
    name: TableName,
    count: Count = 10,
    as_json: AsJson = False,
) -> None:
    """Print the ids that would be evicted last, best first."""
    with target.connect(transport="grpc") as client:
        ids = client.table(name).hottest(count).tolist()
    if as_json:
        printer.print_json(ids)
        return
    for id_ in ids:
        printer.result(str(id_))


@with_target
def nearest(
    target: Target,
    name: TableName,
    id_: Annotated[int, typer.Argument(metavar="ID", help="The id to compare with. It may be negative.")],
    count: Count = 10,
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
