"""psctl table create, alter and drop."""

import dataclasses
import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli.commands.table.rules import parse_rule, parse_shape
from embedps_server.cli.options import (
    EVICTION_HELP,
    AsJson,
    Eviction,
    TableName,
    ValueDtype,
    Yes,
    parse_seconds,
)
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    import embedps


_OPTIMIZER_HELP = (
    "How gradients are applied: sgd, adagrad, rowwise_adagrad, adam, adamw or ftrl, "
    "with any settings in brackets, as in 'sgd(momentum=0.9)'."
)
_HISTORY_HELP = "How many removed ids to remember, for psctl table export --since."
_ADMIT_HELP = "An id gets its row in the Nth training lookup that has it."
Capacity = Annotated[int | None, typer.Option(metavar="ROWS", help="The most rows, over all shards.")]
Ttl = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="Remove rows that go untrained for this long, such as 90s, 12h or 30d. 0 is never.",
    ),
]
LearningRate = Annotated[float | None, typer.Option(metavar="RATE", help="The optimizer's learning rate.")]


def _optimizer(text: str | None, lr: float | None, present: Any = None) -> Any:
    from embedps._core.spec import OPTIMIZERS

    optimizer = present if text is None else parse_rule(text, OPTIMIZERS, "--optimizer")
    return optimizer if lr is None else dataclasses.replace(optimizer, lr=lr)


@with_target
def create(
    target: Target,
    name: TableName,
    dim: Annotated[str, typer.Option(metavar="WIDTH", help="Numbers in a row, or a shape such as 4x8.")],
    capacity: Capacity = None,
    index_num: Annotated[
        int | None, typer.Option(metavar="N", help="Ids lie in [0, N). Without --capacity, all of them fit.")
    ] = None,
    optimizer: Annotated[str, typer.Option(metavar="RULE", help=_OPTIMIZER_HELP)] = "sgd",
    lr: LearningRate = None,
    initializer: Annotated[
        str,
        typer.Option(
            metavar="RULE",
            help="How new rows are filled: zeros, ones, constant, uniform, normal or truncated_normal, "
            "with any settings in brackets, as in 'normal(std=0.1)'.",
        ),
    ] = "uniform",
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The seed for new rows. Default: a hash of the name.")
    ] = None,
    key_dtype: Annotated[Literal["int64", "int32"], typer.Option(help="The type of the ids.")] = "int64",
    admit_after: Annotated[int, typer.Option(metavar="N", help=_ADMIT_HELP)] = 1,
    trainable: Annotated[
        bool, typer.Option("--trainable/--frozen", help="Whether the table accepts gradients.")
    ] = True,
    export_history: Annotated[
        int | None, typer.Option(metavar="N", help=f"{_HISTORY_HELP} Default: the capacity.")
    ] = None,
    eviction: Eviction = "lru",
    ttl: Ttl = None,
    value_dtype: ValueDtype = "float32",
    as_json: AsJson = False,
) -> None:
    """Create a table, and show the memory that it needs when full. Repeating it changes nothing."""
    if capacity is None and index_num is None:
        raise InvalidArgument("give --capacity, or --index-num N if the ids lie in [0, N)")
    from embedps._core.spec import INITIALIZERS
    from embedps_server.cli.output import table_report

    shape, step = parse_shape(dim), _optimizer(optimizer, lr)
    fill = parse_rule(initializer, INITIALIZERS, "--initializer")
    with target.connect(transport="grpc") as client:
        table = client.create_table(
            name,
            shape,
            capacity,
            optimizer=step,
            initializer=fill,
            seed=seed,
            index_num=index_num,
            key_dtype=key_dtype,
            admit_after=admit_after,
            trainable=trainable,
            export_history=export_history,
            eviction=eviction,
            ttl=parse_seconds(ttl, "--ttl"),
            value_dtype=value_dtype,
        )
        table_report.describe(table.spec, client.status(), as_json)


def _losses(old: "embedps.TableSpec", new: "embedps.TableSpec", rows: list[int]) -> list[str]:
    """What altering a table with this many rows on each shard would destroy."""
    evicted = sum(max(count - new._shard_capacity(shard, len(rows)), 0) for shard, count in enumerate(rows))
    losses = [f"evicts {display.counted(evicted, 'row')}"] if evicted else []
    before, after = ((type(spec.optimizer), spec.optimizer._state_width(spec._width)) for spec in (old, new))
    if any(rows) and before[1] and before != after:
        losses.append(f"discards the {before[0].__name__} state of {display.counted(sum(rows), 'row')}")
    if any(rows) and (old.eviction, new.eviction) == ("lfu", "lru"):
        losses.append("discards the rows' counts")
    if any(rows) and new.ttl and not new.trainable and (old.trainable or new.ttl != old.ttl):
        losses.append(f"removes all rows within {display.duration(new.ttl)}, since reads renew none")
    elif any(rows) and new.ttl and new.ttl < (old.ttl or math.inf):
        losses.append(f"removes each row that goes unused for {display.duration(new.ttl)}")
    return losses


@with_target
def alter(
    target: Target,
    name: TableName,
    capacity: Capacity = None,
    optimizer: Annotated[str | None, typer.Option(metavar="RULE", help=_OPTIMIZER_HELP)] = None,
    lr: LearningRate = None,
    admit_after: Annotated[int | None, typer.Option(metavar="N", help=_ADMIT_HELP)] = None,
    trainable: Annotated[
        bool | None, typer.Option("--trainable/--frozen", help="Whether the table accepts gradients.")
    ] = None,
    eviction: Annotated[Literal["lru", "lfu"] | None, typer.Option(help=EVICTION_HELP)] = None,
    ttl: Ttl = None,
    export_history: Annotated[int | None, typer.Option(metavar="N", help=_HISTORY_HELP)] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Change a table's settings. Asks first if that removes rows, or discards optimizer state or counts."""
    given: dict[str, Any] = {"capacity": capacity, "admit_after": admit_after, "trainable": trainable}
    given |= {"eviction": eviction, "ttl": parse_seconds(ttl, "--ttl"), "export_history": export_history}
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if not changes and optimizer is None and lr is None:
        raise InvalidArgument(
            "give one of --capacity, --optimizer, --lr, --admit-after, --eviction, --ttl, --export-history, "
            "--trainable and --frozen"
        )
    from embedps_server.cli.output import table_report

    with target.connect(transport="grpc") as client:
        table = client.table(name)
        if optimizer is not None or lr is not None:
            changes["optimizer"] = _optimizer(optimizer, lr, table.spec.optimizer)
        altered = dataclasses.replace(table.spec, **changes)
        if losses := _losses(table.spec, altered, [shard.rows for shard in table.stats().shards]):
            printer.confirm(f"Altering table {name!r} {' and '.join(losses)}. Go ahead?", yes)
        is_new_rate = altered.optimizer.lr != table.spec.optimizer.lr
        with display.progress("Altering"):
            table.alter(**changes)
        if is_new_rate:
            printer.note(
                "note: running PyTorch trainers keep their own rate, as do those that load a saved optimizer"
            )
        table_report.describe(table.spec, client.status(), as_json)


@with_target
def drop(target: Target, name: TableName, yes: Yes = False, as_json: AsJson = False) -> None:
    """Remove a table and all its rows. Checkpoints keep their copies."""
    from embedps_server.cli.output.table_report import report

    with target.connect(transport="grpc") as client:
        rows = report(client.table(name).spec, client.status())["rows"]
        held = "rows" if rows is None else display.counted(rows, "row")
        printer.confirm(f"Drop table {name!r} and its {held}?", yes)
        client.drop_table(name)
    if as_json:
        printer.print_json({"dropped": name})
    else:
        printer.result(f"dropped table {name!r}")
