"""psctl bench."""

import contextlib
import secrets
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from embedps._core.errors import CapacityExceeded, NotFound, Unavailable
from embedps_server.cli.options import AsJson
from embedps_server.cli.output import display, printer
from embedps_server.cli.output.problems import require_healthy
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    import embedps

_VOCABULARY = 1_000_000
_ZIPF_EXPONENT = 1.05
_WARM_UP_STEPS = 3


@contextlib.contextmanager
def _scratch_table(client: "embedps.Client", dim: int, capacity: int) -> Iterator["embedps.Table"]:
    """Dropped after an error, Ctrl-C, SIGTERM or a closed terminal too."""
    import embedps

    name = f"bench-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        try:
            yield client.create_table(
                name, dim, capacity, optimizer=embedps.optim.Adagrad(), export_history=0
            )
        finally:
            try:
                with contextlib.suppress(NotFound):
                    client.drop_table(name)
            except Unavailable:
                printer.note(f"warning: the scratch table may be left; remove it: psctl table drop {name}")
                raise


def _measure(table: "embedps.Table", batch: int, features: int, seconds: float) -> dict[str, Any]:
    """Only the two calls are timed; drawing the next ids is not."""
    import numpy as np

    random = np.random.default_rng(0)
    cumulative = np.cumsum(np.arange(1, _VOCABULARY + 1) ** -_ZIPF_EXPONENT)
    gradients = random.standard_normal((batch, features, *table.value_shape), np.float32)

    def step() -> tuple[float, float]:
        ranks = np.searchsorted(cumulative, random.random((batch, features)) * cumulative[-1])
        ids = ranks + np.arange(features) * _VOCABULARY
        began = time.perf_counter()
        lookup = table.lookup(ids)
        between = time.perf_counter()
        table.push_gradient(lookup, gradients)
        return between - began, time.perf_counter() - between

    steps: list[tuple[float, float]] = []
    with display.progress("Measuring", seconds) as advance:
        for _ in range(_WARM_UP_STEPS):
            step()
        before, last = table.stats(), time.monotonic()
        deadline = last + seconds
        while last < deadline:
            steps.append(step())
            advance(time.monotonic() - last)
            last = time.monotonic()
    after, times = table.stats(), np.array(steps)
    hits, misses = after.hits - before.hits, after.misses - before.misses
    phases = {"lookup": times[:, 0], "push": times[:, 1], "step": times.sum(axis=1)}
    return {
        "steps": len(steps),
        "ids_per_step": batch * features,
        "distinct_ids_per_step": round((hits + misses) / len(steps)),
        "ids_per_second": batch * features * len(steps) / times.sum(),
        "hit_ratio": hits / (hits + misses),
        "evictions": after.evictions - before.evictions,
        **{
            f"{name}_ms": {f"p{rank}": 1000 * np.percentile(phase, rank) for rank in (50, 90, 99)}
            for name, phase in phases.items()
        },
    }


@with_target
def bench(
    target: Target,
    seconds: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="How long to measure.")] = 5.0,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Samples in a step.")] = 4096,
    features: Annotated[int, typer.Option(min=1, metavar="N", help="Ids in a sample.")] = 26,
    dim: Annotated[int, typer.Option(min=1, metavar="WIDTH", help="Numbers in a row.")] = 32,
    capacity: Annotated[
        int, typer.Option(min=1, metavar="ROWS", help="The most rows that the scratch table holds.")
    ] = 1_000_000,
    transport: Annotated[
        Literal["auto", "socket", "grpc"],
        typer.Option(help="How rows travel. auto takes the fastest way to each shard."),
    ] = "auto",
    wire_dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], typer.Option(help="The precision of rows in transit.")
    ] = "float32",
    as_json: AsJson = False,
) -> None:
    """Time training steps from this machine. They use a scratch table, which is dropped afterwards."""
    from embedps._core.limits import check_call_size
    from embedps_server.cli.output.table_report import report

    check_call_size(batch * features * (8 + 4 * dim), "--batch, --features and --dim")
    with target.connect(transport=transport, wire_dtype=wire_dtype) as client:
        cluster = client.status()
        require_healthy(cluster)
        with _scratch_table(client, dim, capacity) as table:
            # Filling the budget would make shards refuse the real tables' new rows.
            if not (memory := report(table.spec, cluster))["fits"]:
                raise CapacityExceeded(
                    f"the scratch table needs about {display.size(memory['full_bytes'])}, more than the "
                    "shards' memory budgets have left; lower --capacity",
                )
            figures = _measure(table, batch, features, seconds)
    setup = {
        "shards": len(cluster.shards),
        "durability": cluster.coordinator.durability,
        "transport": " and ".join(sorted({shard.transport for shard in cluster.shards})),
        "wire_dtype": wire_dtype,
        "dim": dim,
    }
    if as_json:
        printer.print_json(setup | figures)
        return
    display.print_fields(
        {
            "Setup": ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in setup.items()),
            "Steps": f"{figures['steps']:,}, each of {figures['ids_per_step']:,} ids "
            f"({figures['distinct_ids_per_step']:,} distinct)",
            "Ids per second": display.number(figures["ids_per_second"]),
            "Hit ratio": f"{display.percent(figures['hit_ratio'])}, {figures['evictions']:,} evictions",
        }
    )
    printer.result("")
    display.print_table(
        ["MS", "P50", "P90", "P99"],
        (
            [name, *(f"{value:.2f}" for value in figures[f"{name}_ms"].values())]
            for name in ("lookup", "push", "step")
        ),
    )
