"""psctl scale."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from embedps._core.errors import InvalidArgument, Unavailable
from embedps_server.cli import exit_codes
from embedps_server.cli.options import AsJson
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target
from embedps_server.lineup import describe_size

if TYPE_CHECKING:
    import embedps

_GOES_ON = "the scaling goes on, if it has begun: psctl status shows it, and psctl scale --cancel gives it up"


def describe(scaling: "embedps.ScalingStatus") -> str:
    copied = f", {scaling.copied:,} of {display.counted(scaling.rows, 'row')}" if scaling.rows else ""
    problem = f"; {scaling.problem}" if scaling.problem else ""
    return f"to {describe_size(scaling.shards, scaling.replicas)}: {scaling.phase}{copied}{problem}"


class _Progress:
    """Moves a bar that ends at 1, and prints a line for each new phase or problem."""

    def __init__(self, advance: Callable[[float], None]) -> None:
        self._advance, self._shown, self._state = advance, 0.0, ("", "")

    def show(self, scaling: "embedps.ScalingStatus") -> None:
        share = min(scaling.copied / max(scaling.rows, 1), 0.99)
        self._advance(share - self._shown)
        self._shown = share
        if self._state != (state := (scaling.phase, scaling.problem)):
            self._state = state
            printer.note(f"scaling {describe(scaling)}")


def _scale(client: "embedps.Client", shards: int | None, replicas: int | None) -> "embedps.ScaleResult":
    from embedps._api import scaling

    try:
        with display.progress("Scaling", 1) as advance:
            return scaling.scale(client._connection, shards, replicas, _Progress(advance).show)
    except KeyboardInterrupt:
        printer.note(_GOES_ON)
        raise typer.Exit(exit_codes.INTERRUPTED) from None
    except Unavailable as error:
        raise Unavailable(f"{error}\n{_GOES_ON}") from None


@with_target
def scale(
    target: Target,
    shards: Annotated[int | None, typer.Option(metavar="N", help="How many shards to have.")] = None,
    replicas: Annotated[
        int | None, typer.Option(metavar="N", help="How many replicas of each shard to have.")
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Give up the scaling that is under way.")] = False,
    wait: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="How long to wait while nothing advances.")
    ] = 120,
    as_json: AsJson = False,
) -> None:
    """Change the number of shards or replicas, while training goes on."""
    if cancel == (shards is not None or replicas is not None):
        raise InvalidArgument("expected --shards, --replicas or both, or else --cancel alone")
    # Within --timeout, which is too short for new shards to start.
    target.connect(transport="grpc").close()
    with replace(target, timeout=wait).connect(transport="grpc") as client:
        if cancel:
            with display.progress("Giving up"):
                client.cancel_scaling()
            report, text = {"cancelled": True}, "gave the scaling up"
        else:
            done = _scale(client, shards, replicas)
            report, text = asdict(done), f"the cluster has {describe_size(done.shards, done.replicas)}"
            if done.dropped:
                printer.note(f"warning: no room for {display.counted(done.dropped, 'row')}, now evicted")
    if as_json:
        printer.print_json(report)
    else:
        printer.result(text)
