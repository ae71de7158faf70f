"""psctl catalog."""

from typing import Annotated

import typer

from embedps_server.cli.groups import command_group
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target

app = command_group("Repair the catalog: the cluster's list of tables and primaries.")


@app.command()
@with_target
def rebuild(
    target: Target,
    accept_loss: Annotated[
        bool,
        typer.Option(
            "--accept-loss", help="Use shards that a scaling has replaced, and lose what changed since."
        ),
    ] = False,
) -> None:
    """Write a lost catalog again, from the shards. Every replica must be up."""
    from embedps.v1.coordinator_pb2 import RebuildCatalogRequest

    tables = target.call("RebuildCatalog", RebuildCatalogRequest(accept_loss=accept_loss)).tables
    printer.result(f"rebuilt the catalog, with {display.counted(len(tables), 'table')}")
    for table in tables:
        printer.result(f"  {table.spec.name}")
