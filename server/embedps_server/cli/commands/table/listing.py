"""psctl table list and describe."""

from embedps_server.cli.options import AsJson, TableName
from embedps_server.cli.output import display, printer
from embedps_server.cli.output.problems import require_healthy
from embedps_server.cli.target import Target, with_target


@with_target
def list_(target: Target, as_json: AsJson = False) -> None:
    """List the tables, with their rows and memory."""
    from embedps_server.cli.output.table_report import report, room_of, shape_text

    with target.connect(transport="grpc") as client:
        specs, cluster = [table.spec for table in client.tables()], client.status()
    reports = [report(spec, cluster) for spec in specs]
    if as_json:
        printer.print_json(reports)
    else:
        display.print_table(
            ["TABLE", "DIM", "OPTIMIZER", "ROWS", "CAPACITY", "FILL", "MEMORY", "WHEN FULL"],
            (
                [
                    spec.name,
                    shape_text(spec),
                    facts["optimizer"]["kind"] if spec.trainable else "frozen",
                    display.number(facts["rows"]),
                    display.number(room_of(spec)),
                    display.percent(display.ratio(facts["rows"], room_of(spec))),
                    display.size(facts["bytes"]),
                    display.size(facts["full_bytes"]),
                ]
                for spec, facts in zip(specs, reports, strict=True)
            ),
        )
    require_healthy(cluster)


@with_target
def describe(target: Target, name: TableName, as_json: AsJson = False) -> None:
    """Show a table's settings, counters and memory, now and when full."""
    from embedps_server.cli.output import table_report

    with target.connect(transport="grpc") as client:
        spec, cluster = client.table(name).spec, client.status()
    table_report.describe(spec, cluster, as_json)
    require_healthy(cluster)
