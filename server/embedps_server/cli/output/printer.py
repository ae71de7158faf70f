"""All that psctl prints. Results go to stdout; progress, questions and errors to stderr."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli import exit_codes

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(value: object) -> str:
    """The value as text that cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def result(text: str) -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    """NaN and infinity, which JSON lacks, become null."""
    strict = json.loads(json.dumps(value), parse_constant=lambda _: None)
    print(json.dumps(strict), flush=True)


def console(*, stderr: bool = False) -> "Console":
    """A rich console that reads no markup in what it is given."""
    from rich.console import Console

    # A pipe has no width: never fold or cut a cell for it.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Columns for `console().print`."""
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else Text(plain(cell)) for cell in row))
    return grid


def confirm(question: str, yes: bool) -> None:
    """Return only if the user agrees, or has with --yes."""
    if yes:
        return
    try:
        agreed = typer.confirm(plain(question), err=True)
    except typer.Abort:
        if sys.stdin.isatty():
            raise
        raise InvalidArgument("nobody answered; pass --yes to go ahead without the question") from None
    if not agreed:
        note("Nothing was changed.")
        raise typer.Exit(exit_codes.FAILED)
