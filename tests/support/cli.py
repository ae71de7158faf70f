"""psctl inside the test's own process, which spares each command a second of imports."""

import json
import sys
from dataclasses import dataclass
from unittest import mock

from typer.testing import CliRunner

from embedps_server.cli import main


@dataclass
class Output:
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def psctl_at(address):
    """Returns `psctl(*arguments, expect=0, answer="")`. Without an answer, stdin is at its end."""

    def psctl(*arguments, expect=0, answer="", **env):
        with (
            CliRunner().isolation(answer, {"EMBEDPS_ADDRESS": address, **env}) as streams,
            mock.patch.object(sys, "argv", ["psctl", *map(str, arguments)]),
        ):
            try:
                main()
            except SystemExit as exit_:
                code = exit_.code
            sys.stdout.flush()
            sys.stderr.flush()
            output = Output(*(stream.getvalue().decode() for stream in streams[:2]))
        assert expect is None or code == expect, output.stdout + output.stderr
        return output

    return psctl
