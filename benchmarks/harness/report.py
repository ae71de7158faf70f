"""Prints figures as tables, and saves them as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness import machine
from benchmarks.harness.figures import Figure

_STYLES = {"met": "green", "missed": "yellow", "WRONG": "bold red", "not run": "dim", "": ""}


def print_figures(console: Console, figures: Sequence[Figure]) -> None:
    table = Table("", "Result", "Range of rounds", "Target", "", "", box=box.SIMPLE_HEAD)
    for column in table.columns[1:4]:
        column.justify, column.no_wrap = "right", True
    for figure in figures:
        table.add_row(
            Text(figure.name),
            "" if figure.value is None else f"{number(figure.value)} {figure.unit}".strip(),
            " to ".join(number(end) for end in figure.spread or ()),
            f"{figure.target.comparison} {figure.target.bound:g}" if figure.target else "",
            Text(figure.verdict, _STYLES[figure.verdict]),
            Text(figure.note),
        )
    console.print(table)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def save_json(path: Path, settings: Mapping[str, object], results: Mapping[str, Sequence[Figure]]) -> None:
    document = {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": machine.describe(),
        "settings": settings,
        "cases": {
            name: [asdict(figure) | {"verdict": figure.verdict} for figure in figures]
            for name, figures in results.items()
        },
    }
    path.write_text(json.dumps(document, indent=2) + "\n")
