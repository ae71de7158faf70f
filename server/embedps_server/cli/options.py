"""Options that several commands share."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..cluster.errors import invalid

if TYPE_CHECKING:
    import embedps

DEFAULT_PORT = 7780

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before destroying data.")]
Address = Annotated[
    str, typer.Option(envvar="EMBEDPS_ADDRESS", metavar="HOST:PORT", help="The cluster's coordinator.")
]
# There is no --token: other users of the machine can read a process's arguments.
TokenFile = Annotated[
    Path | None,
    typer.Option(
        envvar="EMBEDPS_TOKEN_FILE",
        exists=True,
        dir_okay=False,
        help="A file that holds the token. Default: the variable EMBEDPS_TOKEN.",
    ),
]
CaFile = Annotated[
    Path | None,
    typer.Option(
        envvar="EMBEDPS_CA_FILE",
        exists=True,
        dir_okay=False,
        help="PEM certificates to verify the cluster's TLS against.",
    ),
]
Timeout = Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="How long to wait for an answer.")]


def read_token(token_file: Path | None, variable: str = "EMBEDPS_TOKEN") -> str | None:
    if token_file is None:
        return os.environ.get(variable) or None
    token = token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not token:
        raise invalid(f"the token file {token_file} is empty")
    return token


def parse_size(text: str) -> int:
    """Bytes from "512MiB", "8G" or "2GB". Only "kB", "MB", "GB" and "TB" are powers of 1,000."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(ib?|b)?|b)?", text.strip().lower())
    if match:
        base = 1000 if match[3] == "b" else 1024
        if size := int(float(match[1]) * base ** " kmgt".index(match[2] or " ")):
            return size
    raise typer.BadParameter(f"expected a size such as 512MiB or 8GiB, got {text!r}")


@dataclass(frozen=True)
class Target:
    """The cluster that a command talks to."""

    address: str
    token: str | None = field(repr=False)
    ca_file: str | None
    timeout: float

    def connect(self, **options: Any) -> "embedps.Client":
        import embedps

        settings = {"token": self.token, "ca_file": self.ca_file, "timeout": self.timeout, **options}
        return embedps.connect(self.address, **settings)


def _target(
    *,
    address: Address = f"127.0.0.1:{DEFAULT_PORT}",
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    timeout: Timeout = 15.0,
) -> Target:
    return Target(address, read_token(token_file), str(ca_file) if ca_file else None, timeout)


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --address, --token-file, --ca-file and --timeout as its first argument, a `Target`."""
    shared = inspect.signature(_target).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        target = _target(**{name: arguments.pop(name) for name in shared})
        command(target, **arguments)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
