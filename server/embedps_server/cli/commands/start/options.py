"""The options that psctl up and psctl join share, and their checks."""

import hashlib
import hmac
import os
from pathlib import Path
from typing import Annotated

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli.options import parse_size, read_token
from embedps_server.launch.settings import NodeSettings, check_token
from embedps_server.machine import addresses

DEFAULT_JOIN_PORT = 7779

DataDir = Annotated[
    Path,
    typer.Option(
        envvar="EMBEDPS_DATA_DIR",
        file_okay=False,
        help="The folder in which this node keeps its tables and logs.",
    ),
]
Advertise = Annotated[
    str | None, typer.Option(metavar="HOST", help="The name or address by which others reach this node.")
]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Run in the background.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Allow listening beyond loopback with no token.")]
JoinTokenFile = Annotated[
    Path | None,
    typer.Option(
        envvar="EMBEDPS_JOIN_TOKEN_FILE",
        exists=True,
        dir_okay=False,
        help="A file with the secret that nodes share. Default: EMBEDPS_JOIN_TOKEN, or else the token.",
    ),
]
HttpPort = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=65535,
        metavar="PORT",
        help="Serve /live, /ready and /metrics on this port, for all of this node's processes.",
    ),
]
TlsCert = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="This node's PEM certificate. Turns TLS on.")
]
TlsKey = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="The certificate's PEM key.")]
TlsCa = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="PEM certificates to verify other nodes against. Default: this node's own.",
    ),
]
MemoryBudget = Annotated[
    int | None,
    typer.Option(
        parser=parse_size,
        metavar="SIZE",
        help="Memory for each replica's tables, such as 8GiB. Default: a share of the machine's.",
    ),
]


def node_settings(
    data_dir: Path,
    host: str,
    advertise: str,
    token: str | None,
    insecure: bool,
    tls: tuple[Path | None, Path | None, Path | None],
    memory_budget: int | None,
) -> NodeSettings:
    check_token(token)
    _check_guarded(host, token, insecure)
    cert, key, ca = (str(file.absolute()) if file else None for file in tls)
    if cert or key or ca:
        if not (cert and key):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        check_certificate(cert, key)
    folder = str(data_dir.expanduser().resolve())
    return NodeSettings(
        folder, host, advertise, addresses.is_wildcard(host), token, cert, key, ca, memory_budget
    )


def _check_guarded(host: str, token: str | None, insecure: bool) -> None:
    if token is None and not insecure and not addresses.is_loopback(host):
        raise InvalidArgument(
            f"{host} is not a loopback address, and with no token anyone could use the cluster: "
            "set EMBEDPS_TOKEN or --token-file, or pass --insecure"
        )


def check_certificate(cert: str, key: str) -> None:
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise InvalidArgument(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from None


def join_token_from(join_token_file: Path | None, token: str | None) -> str:
    # Derived, because nodes send it unencrypted.
    secret = read_token(join_token_file, "EMBEDPS_JOIN_TOKEN") or token or ""
    return hmac.new(os.fsencode(secret), b"embedps nodes", hashlib.sha256).hexdigest()
