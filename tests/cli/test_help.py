"""What --help prints, for every command."""

import re

import pytest
import typer

from embedps_server.cli import app
from tests.support.cli import psctl_at


def commands(command, path=()):
    yield pytest.param(path, command, id=" ".join(("psctl", *path)))
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*path, name))


@pytest.mark.parametrize(("path", "command"), list(commands(typer.main.get_command(app))))
def test_help_at_80_columns_explains_everything_and_cuts_nothing_off(path, command, monkeypatch):
    # The test runner's own width is 80 after the margin, and a terminal's before it.
    monkeypatch.setitem(app.info.context_settings, "terminal_width", 78)
    text = psctl_at("")(*path, "--help").stdout
    assert not [line for line in text.splitlines() if len(line) > 80 or re.search(r"\w-$", line)]
    summaries = [
        re.match(r".*?\.(?= |$)", each.help)[0] for each in getattr(command, "commands", {}).values()
    ]
    for sentence in (command.help, *summaries, *(each.help for each in command.params)):
        assert sentence.endswith(".")
        assert sentence in " ".join(text.split())
