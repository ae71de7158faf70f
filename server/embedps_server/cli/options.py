"""Options that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli.output.display import SECONDS_IN

DEFAULT_PORT = 7780

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before destroying data.")]
Address = Annotated[
    str,
    typer.Option(
        envvar="EMBEDPS_ADDRESS",
        metavar="HOST:PORT",
        help="The cluster's coordinator, or several with commas between.",
    ),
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
# Stopping and restarting take as long as a snapshot does.
RestartWait = Annotated[
    float, typer.Option(min=1, metavar="SECONDS", help="How long to wait for snapshots and recovery.")
]
TableName = Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")]
EVICTION_HELP = "Which row a full shard evicts: the least recently used (lru), or the least often (lfu)."
Eviction = Annotated[Literal["lru", "lfu"], typer.Option(help=EVICTION_HELP)]
ValueDtype = Annotated[
    Literal["float32", "bfloat16", "float16"],
    typer.Option(help="The precision in which shards store values."),
]


def read_token(token_file: Path | None, variable: str = "EMBEDPS_TOKEN") -> str | None:
    if token_file is None:
        return os.environ.get(variable) or None
    token = token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not token:
        raise InvalidArgument(f"the token file {token_file} is empty")
    return token


def split_list(addresses: str) -> list[str]:
    return [address.strip() for address in addresses.split(",")]


def parse_size(text: str) -> int:
    """Bytes from "512MiB", "8G" or "2GB". Only "kB", "MB", "GB" and "TB" are powers of 1,000."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(ib?|b)?|b)?", text.strip().lower())
    if match:
        base = 1000 if match[3] == "b" else 1024
        if size := int(float(match[1]) * base ** " kmgt".index(match[2] or " ")):
            return size
    raise typer.BadParameter(f"expected a size such as 512MiB or 8GiB, got {text!r}")


def parse_seconds(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    unit = text[-1:] if text[-1:] in SECONDS_IN else ""
    try:
        return float(text.removesuffix(unit)) * SECONDS_IN.get(unit, 1)
    except ValueError:
        raise InvalidArgument(
            f"{option}: expected a time such as 90s, 15m, 12h or 30d, got {text!r:.80}"
        ) from None
