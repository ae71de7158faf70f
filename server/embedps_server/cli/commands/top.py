"""psctl top."""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from embedps_server.cli import exit_codes
from embedps_server.cli.options import AsJson
from embedps_server.cli.output import printer
from embedps_server.cli.output.display import number, percent, ratio, size, sparkline
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    from rich.console import RenderableType

    import embedps

Frame = dict[str, Any]

_HISTORY = 48
_TABLE_HISTORY = 8
_COLOURS = {"ok": "green", "degraded": "bold yellow"}


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.2f} ms"


def _times(value: float | None) -> str:
    return number(value, ".2f")


_TRENDS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "lookup_calls_per_second": ("Lookups/s", number),
    "lookup_ids_per_second": ("Lookup ids/s", number),
    "push_ids_per_second": ("Push ids/s", number),
    "lookup_seconds": ("Lookup latency", _milliseconds),
    "push_seconds": ("Push latency", _milliseconds),
    "hit_ratio": ("Hit ratio", percent),
    "read_hit_ratio": ("Read hit ratio", percent),
    "load_skew": ("Load skew", _times),
}


def _frames(client: "embedps.Client", interval: float) -> Iterator[Frame]:
    import embedps
    from embedps_server.cli.output.rates import between

    specs: dict[str, embedps.TableSpec] = {}
    before, then = client.status(), time.monotonic()
    while True:
        time.sleep(max(then + interval - time.monotonic(), 0))
        after, now = client.status(), time.monotonic()
        # Without the coordinator, the shards are still worth watching.
        if after.coordinator.pid:
            with contextlib.suppress(embedps.Unavailable):
                specs = {table.name: table.spec for table in client.tables()}
        # No rates span a scaling.
        if len(before.shards) == len(after.shards):
            yield {"time": datetime.now(UTC).isoformat(), **between(before, after, now - then, specs)}
        before, then = after, now


def _roles_and_lag(replicas: Sequence[Frame]) -> tuple[str, str]:
    lags = (each["lag"] for each in replicas if each["lag"] is not None)
    return ", ".join(each["role"] for each in replicas), number(max(lags, default=None))


def _screen(address: str, history: Sequence[Frame]) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    frame = history[-1]
    trends = [
        Text(f"{label:<16}{show(frame[key]):>12}  ", no_wrap=True, overflow="crop").append(
            sparkline([past[key] for past in history]), "cyan"
        )
        for key, (label, show) in _TRENDS.items()
    ]
    replicated = any(len(shard["replicas"]) > 1 for shard in frame["shards"])
    headers = ["SHARD", "STATE", "ROWS", "MEMORY", "OF BUDGET", "LOOKUP IDS/S", "LOOKUP", "PUSH"]
    shards = printer.table(
        headers + ["REPLICAS", "LAG"] * replicated,
        (
            [
                shard["index"],
                Text(shard["state"], _COLOURS.get(shard["state"], "bold red")),
                number(shard["rows"]),
                size(shard["bytes"]),
                percent(ratio(shard["bytes"], shard["memory_budget"])),
                number(shard["lookup_ids_per_second"]),
                _milliseconds(shard["lookup_seconds"]),
                _milliseconds(shard["push_seconds"]),
                *(_roles_and_lag(shard["replicas"]) if replicated else ()),
            ]
            for shard in frame["shards"]
        ),
    )
    hits = [
        {each["name"]: each["hit_ratio"] for each in past["tables"]} for past in history[-_TABLE_HISTORY:]
    ]
    tables = printer.table(
        ["TABLE", "ROWS", "FILL", "SKEW", "EVICTED/S", "EXPIRED/S", "STALE/S", "HITS", ""],
        (
            [
                table["name"],
                number(table["rows"]),
                percent(table["fill"]),
                _times(table["skew"]),
                number(table["evictions_per_second"]),
                number(table["expired_per_second"]),
                number(table["stale_gradients_per_second"]),
                percent(table["hit_ratio"]),
                Text(sparkline([past.get(table["name"]) for past in hits]), "cyan"),
            ]
            for table in frame["tables"]
        ),
    )
    title = Text(f"embedps at {printer.plain(address)}, {frame['time'][11:19]} UTC", "bold")
    overflows = [
        f"table {table['name']!r}: {table['overflows_per_second']:,.1f} updates/s overflow, and are left out"
        for table in frame["tables"]
        if table["overflows_per_second"]
    ]
    faults = [Text(printer.plain(problem), "red") for problem in (*frame["problems"], *overflows)]
    # The last line is empty, so that the terminal's echo of Ctrl-C cannot wrap and shift the screen.
    return Group(title, *faults, "", *trends, "", shards, "", tables, "")


@with_target
def top(
    target: Target,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="The time between frames.")
    ] = 1.0,
    count: Annotated[
        int | None,
        typer.Option("--count", "-n", min=1, max=2**31, metavar="N", help="Stop after N frames."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Watch rates, latency, hit ratio and fill. It runs until Ctrl-C; --json prints a line per frame."""
    from rich.live import Live

    console, history = printer.console(), collections.deque[Frame](maxlen=_HISTORY)
    with target.connect(transport="grpc") as client, contextlib.ExitStack() as stack:
        live = None
        if console.is_terminal and not as_json:
            live = stack.enter_context(Live(console=console, auto_refresh=False))
        try:
            for frame in itertools.islice(_frames(client, interval), count):
                history.append(frame)
                if as_json:
                    printer.print_json(frame)
                elif live:
                    live.update(_screen(target.address, list(history)), refresh=True)
                else:
                    console.print(_screen(target.address, list(history)))
        except KeyboardInterrupt:
            return
    if not history[-1]["healthy"]:
        raise typer.Exit(exit_codes.UNAVAILABLE)
