"""Groups of commands, whose lists in --help cut no summary short."""

import sys
from typing import Any

import typer
from typer.core import TyperGroup


class WholeSummaries(TyperGroup):
    """A command's summary is its first sentence. One that does not fit the terminal is wrapped."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for command in self.commands.values():
            command.short_help = command.get_short_help_str(sys.maxsize)


def command_group(summary: str) -> typer.Typer:
    return typer.Typer(cls=WholeSummaries, help=summary, no_args_is_help=True)
