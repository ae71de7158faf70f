"""How a node reaches etcd, for psctl up and psctl join."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli.commands.start.options import check_certificate
from embedps_server.launch.settings import NodeSettings

EtcdCa = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="Reach etcd by TLS, and verify it against this PEM file."),
]
EtcdCert = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A PEM certificate to present to etcd.")
]
EtcdKey = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="The PEM key of the certificate for etcd.")
]
EtcdUser = Annotated[str | None, typer.Option(metavar="NAME", help="The user to log in to etcd as.")]
EtcdPasswordFile = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A file with the etcd user's password.")
]


def with_etcd(
    node: NodeSettings,
    tls: tuple[Path | None, Path | None, Path | None],
    user: str | None,
    password_file: Path | None,
) -> NodeSettings:
    ca, cert, key = (str(file.absolute()) if file else None for file in tls)
    if ca or cert or key:
        _check_tls(ca, cert, key)
    if bool(user) != bool(password_file):
        raise InvalidArgument("--etcd-user and --etcd-password-file go together")
    password = None
    if password_file:
        password = password_file.read_text(encoding="utf-8-sig", errors="replace").rstrip("\r\n")
        if not password:
            raise InvalidArgument(f"the password file {password_file} is empty")
    return replace(
        node,
        etcd_ca_file=ca,
        etcd_cert_file=cert,
        etcd_key_file=key,
        etcd_user=user or None,
        etcd_password=password,
    )


def _check_tls(ca: str | None, cert: str | None, key: str | None) -> None:
    import ssl

    if not ca or bool(cert) != bool(key):
        raise InvalidArgument("--etcd-cert and --etcd-key go together, and need --etcd-ca")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca)
    except ssl.SSLError as error:
        raise InvalidArgument(f"{ca} holds no PEM certificate: {error}") from None
    if cert and key:
        check_certificate(cert, key)
