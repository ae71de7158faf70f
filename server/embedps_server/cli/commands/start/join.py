"""psctl join: add this machine to a cluster."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli.commands.start.etcd_options import (
    EtcdCa,
    EtcdCert,
    EtcdKey,
    EtcdPasswordFile,
    EtcdUser,
    with_etcd,
)
from embedps_server.cli.commands.start.options import (
    DEFAULT_JOIN_PORT,
    Advertise,
    DataDir,
    Detach,
    HttpPort,
    Insecure,
    JoinTokenFile,
    MemoryBudget,
    TlsCa,
    TlsCert,
    TlsKey,
    join_token_from,
    node_settings,
)
from embedps_server.cli.commands.start.running import run_node
from embedps_server.cli.options import TokenFile, read_token, split_list
from embedps_server.launch.settings import LaunchSettings
from embedps_server.machine import addresses

# They travel in every report.
_MOST_PORTS = 2000


def join(
    head: Annotated[
        str,
        typer.Argument(
            metavar="HEAD[:PORT]",
            help="The head, which is the machine that ran psctl up --nodes, and its join port. "
            "With the catalog in etcd, any nodes of the cluster, with commas between.",
        ),
    ],
    data_dir: DataDir = Path("embedps-data"),
    host: Annotated[
        str | None,
        typer.Option(
            "--host",
            metavar="HOST",
            help="The address to listen on. Default: the one on the route to the head.",
        ),
    ] = None,
    advertise: Advertise = None,
    published_on_loopback: Annotated[
        bool,
        typer.Option(
            "--published-on-loopback",
            help="This node's ports are also published at 127.0.0.1, as by Docker. "
            "Clients that reach the coordinator there are sent to them.",
        ),
    ] = False,
    detach: Detach = False,
    http_port: HttpPort = None,
    memory_budget: MemoryBudget = None,
    token_file: TokenFile = None,
    join_token_file: JoinTokenFile = None,
    insecure: Insecure = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
    zone: Annotated[
        str,
        typer.Option(metavar="NAME", help="This node's rack or zone. A shard's replicas avoid sharing one."),
    ] = "",
    ports: Annotated[
        str | None,
        typer.Option(
            metavar="PORT,FIRST-LAST",
            help="The ports that this node's replicas may have. Default: any after the coordinator's.",
        ),
    ] = None,
    etcd_ca: EtcdCa = None,
    etcd_cert: EtcdCert = None,
    etcd_key: EtcdKey = None,
    etcd_user: EtcdUser = None,
    etcd_password_file: EtcdPasswordFile = None,
) -> None:
    """Add this machine to a cluster as a node. It waits for the head, and goes on serving without it."""
    heads = [
        addresses.join_address(*addresses.split_address(each, DEFAULT_JOIN_PORT)) for each in split_list(head)
    ]
    if len(zone) > 128 or not zone.isprintable():
        raise InvalidArgument("--zone takes a name of up to 128 printable characters")
    token = read_token(token_file)
    host = host or _own_ip(heads, data_dir)
    advertise = advertise or (_own_ip(heads, data_dir) if addresses.is_wildcard(host) else host)
    node = node_settings(
        data_dir, host, advertise, token, insecure, (tls_cert, tls_key, tls_ca), memory_budget
    )
    node = with_etcd(node, (etcd_ca, etcd_cert, etcd_key), etcd_user, etcd_password_file)
    launch = LaunchSettings(
        replace(node, on_loopback=published_on_loopback, zone=zone, ports=_parse_ports(ports)),
        heads=heads,
        join_token=join_token_from(join_token_file, token),
        http_port=http_port,
        owner=None if detach else os.getpid(),
    )
    run_node(launch)


def _parse_ports(text: str | None) -> list[int]:
    ports: set[int] = set()
    for part in [] if text is None else split_list(text):
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part, re.ASCII)
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) <= 65535:
            raise InvalidArgument(f"--ports takes ports and ranges, such as 7781,7791-7799; got {text!r}")
        ports.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if len(ports) > _MOST_PORTS:
        raise InvalidArgument(f"--ports takes up to {_MOST_PORTS:,} ports")
    return sorted(ports)


def _own_ip(heads: list[str], data_dir: Path) -> str:
    """On the route to any coordinator: the name of a head that is gone may be gone too."""
    from embedps_server.launch.nodes.orders import kept_orders

    failures = []
    for address in (*heads, *kept_orders(data_dir.expanduser()).coordinators):
        try:
            return addresses.own_ip_towards(addresses.split_address(address)[0])
        except (InvalidArgument, OSError) as failure:
            failures.append(failure)
    raise failures[0]
