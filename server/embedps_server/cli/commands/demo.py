"""psctl demo."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from embedps_server.cli.options import AsJson, Eviction, ValueDtype
from embedps_server.cli.output import display, printer

if TYPE_CHECKING:
    from embedps_server.demo.training import Report


def demo(
    ratings: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A text table of user, item and rating, such as MovieLens's. Default: generated ratings.",
        ),
    ] = None,
    capacity: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Keep at most N users and N items. Default: room for all.",
        ),
    ] = None,
    shards: Annotated[int, typer.Option(min=1, metavar="N", help="How many shards hold the rows.")] = 2,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Passes over the ratings. Default: 15, or fewer if that is over 3,000 steps.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The seed for all that is random.")
    ] = 0,
    wire_dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], typer.Option(help="The precision of rows in transit.")
    ] = "float32",
    eviction: Eviction = "lru",
    value_dtype: ValueDtype = "float32",
    as_json: AsJson = False,
) -> None:
    """Train a recommender on a temporary local cluster. It reports the error on held-out ratings."""
    import numpy as np
    from rich.progress import Progress

    import embedps
    from embedps_server import LocalCluster
    from embedps_server.demo.ratings import generate_ratings
    from embedps_server.demo.training import plan_training, run_training
    from embedps_server.readers.ratings import read_ratings

    if ratings is None:
        data = generate_ratings(np.random.default_rng(seed))
    else:
        data, columns = read_ratings(ratings)
        printer.note(f"Taking {columns}")
    plan = plan_training(data, shards, capacity, epochs, seed)
    source = "generated ratings" if ratings is None else f"ratings from {ratings}"
    printer.note(f"Starting a local cluster for {len(data):,} {source}")
    with (
        LocalCluster(shards=shards) as cluster,
        embedps.connect(cluster.address, wire_dtype=wire_dtype) as client,
        Progress(console=printer.console(stderr=True), redirect_stdout=False) as progress,
    ):
        task = progress.add_task("Training", total=plan.steps)
        report = run_training(
            client, plan, lambda: progress.advance(task), eviction=eviction, value_dtype=value_dtype
        )
    if as_json:
        printer.print_json(asdict(report))
    else:
        _print_report(report)


def _print_report(report: "Report") -> None:
    lines = {
        "Held-out RMSE": f"{report.rmse:.4f} (predicting the mean: {report.baseline_rmse:.4f})",
        "Ratings": f"{report.train_ratings:,} trained on, {report.held_out_ratings:,} held out",
        "Epochs": f"{report.epochs}, in batches of {report.batch_size:,}",
        "Rows per shard": " | ".join(f"{rows:,}" for rows in report.rows_per_shard),
        "Evictions": f"{report.evictions:,}",
        "Ids per second": f"{report.ids_per_second:,} over {report.train_seconds:.1f} s",
    }
    display.print_fields(lines)
