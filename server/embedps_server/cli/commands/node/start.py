"""psctl up and psctl join: run a node on this machine."""

import os
import re
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from embedps._core.errors import InvalidArgument
from embedps_server.cli import exit_codes
from embedps_server.cli.commands.node.options import (
    Advertise,
    DataDir,
    Detach,
    HttpPort,
    Insecure,
    JoinTokenFile,
    MemoryBudget,
    TlsCert,
    TlsKey,
    join_token_from,
    node_settings,
)
from embedps_server.cli.options import DEFAULT_PORT, TokenFile, read_token
from embedps_server.cli.output import printer
from embedps_server.cli.output.log_records import print_records
from embedps_server.config import Durability
from embedps_server.launch import logs
from embedps_server.launch.launcher import Launcher
from embedps_server.launch.settings import (
    MAX_SHARDS,
    ClusterSettings,
    LaunchSettings,
    checkpoint_location,
    read_token_digest,
)
from embedps_server.launch.sites import recall_sites
from embedps_server.machine import addresses

DEFAULT_JOIN_PORT = 7779
DEFAULT_SHARDS = 2
# Such as s3:/bucket or s3//bucket.
_ALMOST_A_URI = re.compile(r"\w+:(?!//)|\w+//")


def up(
    shards: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_SHARDS, help="How many shards. Default: as many as last time, or 2."),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on; 0.0.0.0 for all.")
    ] = addresses.LOOPBACK,
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="The coordinator's port. Shard i has this + 1 + i.")
    ] = DEFAULT_PORT,
    data_dir: DataDir = Path("embedps-data"),
    checkpoint_dir: Annotated[
        str | None,
        typer.Option(
            metavar="PATH|URI", help="A place that all nodes share. Default: inside the data folder."
        ),
    ] = None,
    durability: Annotated[Durability, typer.Option(help="What an acknowledged call survives.")] = "journal",
    detach: Detach = False,
    nodes: Annotated[
        int, typer.Option(min=0, help="Wait for this many nodes (see psctl join) and put the shards on them.")
    ] = 0,
    advertise: Advertise = None,
    join_port: Annotated[
        int | None,
        typer.Option(
            "--join-port",
            "--ray-port",
            min=1,
            max=65535,
            help=f"The port that nodes join. Default: {DEFAULT_JOIN_PORT}.",
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Deploy onto this Ray cluster, from one of its nodes, and return."
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Serve Prometheus metrics here. Shard i has this + 1 + i."),
    ] = None,
    socket_port: Annotated[
        int | None,
        typer.Option(
            min=1, max=65535, help="Shard i takes plain sockets on this + 1 + i. Default: any port."
        ),
    ] = None,
    http_port: HttpPort = None,
    memory_budget: MemoryBudget = None,
    token_file: TokenFile = None,
    read_token_file: Annotated[
        Path | None,
        typer.Option(
            envvar="EMBEDPS_READ_TOKEN_FILE",
            exists=True,
            dir_okay=False,
            help="A file with a second token, which may only read. Default: the variable EMBEDPS_READ_TOKEN.",
        ),
    ] = None,
    join_token_file: JoinTokenFile = None,
    insecure: Insecure = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="What to verify shards against. Default: --tls-cert."),
    ] = None,
) -> None:
    """Start a cluster. SIGTERM or Ctrl-C stops it cleanly."""
    joinable = nodes > 0 and not ray_address
    if join_port and not joinable:
        raise InvalidArgument("--join-port is where nodes join: it needs --nodes, and no --ray-address")
    # The variable may be set for a whole machine.
    if join_token_file and not joinable and "EMBEDPS_JOIN_TOKEN_FILE" not in os.environ:
        raise InvalidArgument(
            "--join-token-file is what nodes join with: it needs --nodes, and no --ray-address"
        )
    if ray_address and advertise:
        raise InvalidArgument(
            "--advertise does not go with --ray-address: each node is known by its address in Ray"
        )
    if ray_address and http_port:
        raise InvalidArgument("--http-port does not go with --ray-address: no process stays to serve it")
    if socket_port and tls_cert:
        raise InvalidArgument("--socket-port does not go with --tls-cert: a socket is not encrypted")
    token = read_token(token_file)
    advertise = advertise or (socket.gethostname() if addresses.is_wildcard(host) else host)
    node = node_settings(
        data_dir, host, advertise, token, insecure, (tls_cert, tls_key, tls_ca), memory_budget
    )
    if joinable and addresses.is_loopback(host) != addresses.is_loopback(advertise):
        raise InvalidArgument(
            f"--host ({host}) and --advertise ({advertise}) must both be loopback, or neither"
        )
    cluster = ClusterSettings(
        shards=shards or len(recall_sites(node.data_dir)) or DEFAULT_SHARDS,
        port=port,
        checkpoint_dir=checkpoint_location(checkpoint_dir, Path(node.data_dir)),
        durability=durability,
        metrics_port=metrics_port,
        nodes=nodes,
        join_port=(join_port or DEFAULT_JOIN_PORT) if joinable else 0,
        ray_address=ray_address,
        socket_port=socket_port,
        read_token_digest=read_token_digest(read_token(read_token_file, "EMBEDPS_READ_TOKEN"), token),
    )
    _check_ports(cluster, http_port)
    if (nodes or ray_address) and checkpoint_dir is None:
        printer.note("note: checkpoints need a --checkpoint-dir that every node shares")
    if _ALMOST_A_URI.match(checkpoint_dir or ""):
        printer.note("warning: --checkpoint-dir is taken as a local folder; a URI begins like s3://bucket")
    join_token = join_token_from(join_token_file, token) if joinable else ""
    owner = None if detach else os.getpid()
    launch = LaunchSettings(node, cluster, join_token=join_token, http_port=http_port, owner=owner)
    if ray_address or detach:
        _start_and_return(launch)
    else:
        _run_in_foreground(launch)


def join(
    head: Annotated[
        str,
        typer.Argument(
            metavar="HEAD[:PORT]", help="The machine that ran psctl up --nodes, and its --join-port."
        ),
    ],
    data_dir: DataDir = Path("embedps-data"),
    host: Annotated[
        str | None, typer.Option(help="The address to listen on. Default: the one on the route to the head.")
    ] = None,
    advertise: Advertise = None,
    published_on_loopback: Annotated[
        bool,
        typer.Option(
            "--published-on-loopback",
            help="Send clients that reach the coordinator at 127.0.0.1 to this node's ports there too.",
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
) -> None:
    """Add this machine to a cluster as a node. It waits for the head, and serves on while that is away."""
    head_host, head_port = addresses.split_address(head, DEFAULT_JOIN_PORT)
    token = read_token(token_file)
    host = host or addresses.own_ip_towards(head_host)
    advertise = advertise or (addresses.own_ip_towards(head_host) if addresses.is_wildcard(host) else host)
    node = node_settings(data_dir, host, advertise, token, insecure, (tls_cert, tls_key, None), memory_budget)
    launch = LaunchSettings(
        replace(node, on_loopback=published_on_loopback),
        head=addresses.join_address(head_host, head_port),
        join_token=join_token_from(join_token_file, token),
        http_port=http_port,
        owner=None if detach else os.getpid(),
    )
    if detach:
        _start_and_return(launch)
    else:
        _run_in_foreground(launch)


def _check_ports(cluster: ClusterSettings, http_port: int | None) -> None:
    firsts = filter(None, (cluster.port, cluster.metrics_port, cluster.socket_port))
    ports = [first + offset for first in firsts for offset in range(1 + cluster.shards)]
    ports += filter(None, (cluster.join_port, http_port))
    if max(ports) > 65535 or len(set(ports)) < len(ports):
        raise InvalidArgument(
            f"--port, --metrics-port and --socket-port each begin a run of {1 + cluster.shards} ports, "
            "which must end by 65535 and overlap neither each other nor --join-port or --http-port"
        )


def _start_and_return(launch: LaunchSettings) -> None:
    launcher = Launcher(launch)
    try:
        printer.result(launcher.wait_ready(printer.note, until_listening=True))
    except BaseException:
        launcher.stop()
        raise
    if launch.cluster and launch.cluster.ray_address:
        launcher.wait()


def _run_in_foreground(launch: LaunchSettings) -> None:
    """Print the node's logs until it ends."""
    follower = logs.Follower(launch.node.logs, lines=0)
    follower.poll()
    launcher = Launcher(launch)
    signal.signal(signal.SIGTERM, lambda *_: launcher.ask_to_stop())
    signal.signal(signal.SIGINT, lambda *_: launcher.interrupt())
    logged: list[str] = []

    def show(news: str) -> None:
        records = follower.poll()
        print_records(records)
        logged.extend(record.message for record in records)
        # On a full disk, it has not reached the log.
        if not news.endswith(tuple(logged)):
            printer.result(news)

    if ready := launcher.wait_ready(show):
        show(ready)
        while launcher.exit_code() is None:
            print_records(follower.poll())
            time.sleep(0.2)
    print_records(follower.poll())
    if launcher.wait():
        raise typer.Exit(exit_codes.FAILED)
