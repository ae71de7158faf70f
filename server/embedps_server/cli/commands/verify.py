"""psctl verify."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from embedps_server.cli.options import AsJson
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target


@with_target
def verify(
    target: Target,
    wait: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="How long to wait for the replicas to answer.")
    ] = 600,
    as_json: AsJson = False,
) -> None:
    """Check that each shard's replicas are equal. Training goes on. Exits with 8 if one differs."""
    # Within --timeout, so that a frozen coordinator does not hold us for all of --wait.
    target.connect(transport="grpc").close()
    with replace(target, timeout=wait).connect(transport="grpc") as client, display.progress("Verifying"):
        digests = client.verify()
    if as_json:
        printer.print_json(list(map(asdict, digests)))
        return
    display.print_table(
        ["SHARD", "REPLICAS", "POSITION", "DIGEST"],
        ([each.index, each.replicas, display.number(each.position), each.digest] for each in digests),
    )
    if not digests:
        printer.note("the cluster has had no table, so there was nothing to compare")
    elif all(each.replicas == 1 for each in digests):
        printer.note("each shard has one replica, so there was nothing to compare")
    else:
        printer.result("every shard's replicas are equal")
