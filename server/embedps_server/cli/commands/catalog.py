"""psctl catalog."""

from typing import Annotated

import typer

from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target

app = typer.Typer(help="Act on the list of tables and primaries.", no_args_is_help=True)


@app.command()
@with_target
def rebuild(
    target: Target,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Go on from shards that a scaling may have replaced.")
    ] = False,
) -> None:
    """Write a lost catalog again, from the shards. Every replica must be up."""
    from embedps.v1.coordinator_pb2 import RebuildCatalogRequest

    with target.calls() as call:
        tables = call("RebuildCatalog", RebuildCatalogRequest(accept_loss=accept_loss)).tables
    printer.result(f"rebuilt the catalog, with {display.counted(len(tables), 'table')}")
    for table in tables:
        printer.result(f"  {table.spec.name}")
