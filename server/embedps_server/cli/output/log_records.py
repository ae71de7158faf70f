"""Log records as psctl shows them."""

from collections.abc import Iterable

from embedps_server.cli.output import printer
from embedps_server.launch.logs import Record


def print_records(records: Iterable[Record], as_json: bool = False) -> None:
    for record in records:
        if as_json:
            printer.print_json(record._asdict())
        else:
            printer.result(f"{record.time} {record.source:<11} {record.level:<7} {record.message}")
