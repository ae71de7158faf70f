"""Numbers, sparklines and progress bars as psctl shows them. An unknown number is a dash."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from embedps_server.cli.output import printer

_BARS = "▁▂▃▄▅▆▇█"

SECONDS_IN = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def number(value: float | None, form: str = ",.0f") -> str:
    return "-" if value is None else format(value, form)


def percent(value: float | None) -> str:
    return number(value, ".1%")


def size(count: float | None) -> str:
    if count is None:
        return "-"
    power = min(max(int(count).bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:,.1f} {' KMGTP'[power]}iB" if power else f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ratio(share: float | None, whole: float | None) -> float | None:
    return share / whole if share is not None and whole else None


def sparkline(values: Sequence[float | None]) -> str:
    """Bars from 0 to the largest value, with a gap where one is unknown."""
    largest = max(filter(None, values), default=1)
    return "".join(" " if value is None else _BARS[round(value / largest * 7)] for value in values)


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields)) + 2
    for label, value in fields.items():
        printer.result(f"{label:<{width}}{value}")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    printer.console().print(printer.table(headers, rows))


@contextlib.contextmanager
def progress(what: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """A bar on stderr, if that is a terminal; it pulses without a total. Yields `advance(amount)`."""
    from rich import progress as bars

    columns = [bars.TextColumn(what), bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()]
    with bars.Progress(
        *columns,
        console=printer.console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(what, total=total)
        yield lambda amount: bar.advance(task, amount)


def duration(seconds: float) -> str:
    """In the largest unit that it is a whole number of."""
    unit = next((unit for unit, size in SECONDS_IN.items() if not seconds % size), "s")
    return f"{seconds / SECONDS_IN[unit]:.12g}{unit}"
