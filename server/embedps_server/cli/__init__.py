"""psctl. Command modules import the client, NumPy and rich inside their functions, to keep --help quick."""

import sys
from typing import Annotated

import typer

from embedps._core.errors import Error
from embedps_server.cli import exit_codes
from embedps_server.cli.commands import (
    bench,
    catalog,
    checkpoints,
    down,
    health,
    logs,
    nodes,
    rebalance,
    scale,
    shard,
    status,
    table,
    top,
    verify,
)
from embedps_server.cli.commands.demo import demo
from embedps_server.cli.commands.restart import restart
from embedps_server.cli.commands.start import join, up
from embedps_server.cli.groups import WholeSummaries
from embedps_server.cli.output import printer

app = typer.Typer(
    name="psctl",
    cls=WholeSummaries,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(demo)
app.command()(up.up)
app.command()(join.join)
app.command()(down.down)
app.command()(restart)
app.command()(status.status)
app.command()(top.top)
app.command()(verify.verify)
app.command()(scale.scale)
app.command()(rebalance.rebalance)
app.command()(bench.bench)
app.command()(logs.logs)
app.command()(health.health)
app.add_typer(table.app, name="table")
app.add_typer(checkpoints.app, name="checkpoint")
app.add_typer(shard.app, name="shard")
app.add_typer(nodes.app, name="node")
app.add_typer(catalog.app, name="catalog")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        printer.result(f"embedps {version('embedps')}")
        raise typer.Exit


@app.callback()
def _psctl(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Start, watch, back up and stop an embedps cluster."""


def main() -> None:
    """Run psctl. An error that the user can act on is one message and an exit code."""
    try:
        app()
    except KeyboardInterrupt:
        sys.exit(exit_codes.INTERRUPTED)
    except (Error, OSError) as error:
        printer.note(f"error: {error}")
        sys.exit(exit_codes.BY_ERROR.get(type(error), exit_codes.FAILED))
