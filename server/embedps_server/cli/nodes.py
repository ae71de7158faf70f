"""psctl up and psctl join: run a node on this machine."""

import os
import secrets
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..cluster import addresses, logs, placement
from ..cluster.errors import invalid
from ..cluster.launcher import Launcher
from ..cluster.settings import (
    MAX_SHARDS,
    ClusterSettings,
    Plan,
    checkpoint_location,
)
from ..service.config import Durability
from . import exit_codes, printer
from .logs import print_records
from .node_options import (
    Advertise,
    DataDir,
    Detach,
    Insecure,
    JoinTokenFile,
    MemoryBudget,
    TlsCert,
    TlsKey,
    check_guarded,
    node_settings,
    ray_token_from,
)
from .options import DEFAULT_PORT, TokenFile, read_token

DEFAULT_RAY_PORT = 7779
DEFAULT_SHARDS = 2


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
    ray_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help=f"The port that nodes join. Default: {DEFAULT_RAY_PORT}."),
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
    memory_budget: MemoryBudget = None,
    token_file: TokenFile = None,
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
    if ray_port and not joinable:
        raise invalid("--ray-port is where nodes join: it needs --nodes, and no --ray-address")
    # The variable may be set for a whole machine.
    if join_token_file and not joinable and "EMBEDPS_JOIN_TOKEN_FILE" not in os.environ:
        raise invalid("--join-token-file is what nodes join with: it needs --nodes, and no --ray-address")
    if ray_address and advertise:
        raise invalid("--advertise does not go with --ray-address: each node is known by its address in Ray")
    token = read_token(token_file)
    advertise = advertise or (socket.gethostname() if addresses.is_wildcard(host) else host)
    node = node_settings(
        data_dir, host, advertise, token, insecure, (tls_cert, tls_key, tls_ca), memory_budget
    )
    if joinable and addresses.is_loopback(host) != addresses.is_loopback(advertise):
        raise invalid(f"--host ({host}) and --advertise ({advertise}) must both be loopback, or neither")
    cluster = ClusterSettings(
        shards=shards or len(placement.recall(node.data_dir)) or DEFAULT_SHARDS,
        port=port,
        checkpoint_dir=checkpoint_location(checkpoint_dir, Path(node.data_dir)),
        durability=durability,
        metrics_port=metrics_port,
        nodes=nodes,
        ray_port=(ray_port or DEFAULT_RAY_PORT) if joinable else 0,
        ray_address=ray_address,
    )
    _check_ports(cluster)
    if (nodes or ray_address) and checkpoint_dir is None:
        printer.note("note: checkpoints need a --checkpoint-dir that every node shares")
    ray_token = (
        None if ray_address else ray_token_from(join_token_file, token) if nodes else secrets.token_hex(32)
    )
    owner = None if detach else os.getpid()
    plan = Plan(node, cluster, ray_token=ray_token, owner=owner)
    if ray_address or detach:
        _start_and_return(plan)
    else:
        _run_in_foreground(plan)


def join(
    head: Annotated[
        str,
        typer.Argument(
            metavar="HEAD[:PORT]", help="The machine that ran psctl up --nodes, and its --ray-port."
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
    memory_budget: MemoryBudget = None,
    token_file: TokenFile = None,
    join_token_file: JoinTokenFile = None,
    insecure: Insecure = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Add this machine to a cluster as a node. It waits for the head, and joins again when that restarts."""
    head_host, head_port = addresses.split_address(head, DEFAULT_RAY_PORT)
    token = read_token(token_file)
    # Ray listens on the network that leads to the head, whatever --host is.
    check_guarded(head_host, token, insecure)
    host = host or addresses.own_ip_towards(head_host)
    advertise = advertise or (addresses.own_ip_towards(head_host) if addresses.is_wildcard(host) else host)
    node = node_settings(data_dir, host, advertise, token, insecure, (tls_cert, tls_key, None), memory_budget)
    plan = Plan(
        replace(node, on_loopback=published_on_loopback),
        head=addresses.join_address(head_host, head_port),
        ray_token=ray_token_from(join_token_file, token),
        owner=None if detach else os.getpid(),
    )
    if detach:
        _start_and_return(plan)
    else:
        _run_in_foreground(plan)


def _check_ports(cluster: ClusterSettings) -> None:
    firsts = filter(None, (cluster.port, cluster.metrics_port))
    ports = [cluster.ray_port, *(first + offset for first in firsts for offset in range(1 + cluster.shards))]
    if max(ports) > 65535 or len(set(ports)) < len(ports):
        raise invalid(
            f"--port and --metrics-port each begin a run of {1 + cluster.shards} ports, "
            "which must end by 65535 and overlap neither each other nor --ray-port"
        )


def _start_and_return(plan: Plan) -> None:
    launcher = Launcher(plan)
    try:
        printer.result(launcher.wait_ready(printer.note, until_listening=True))
    except BaseException:
        launcher.stop()
        raise
    if plan.cluster and plan.cluster.ray_address:
        launcher.wait()


def _run_in_foreground(plan: Plan) -> None:
    """Print the node's logs until it ends."""
    follower = logs.Follower(plan.node.logs, lines=0)
    follower.poll()
    launcher = Launcher(plan)
    signal.signal(signal.SIGTERM, lambda *_: launcher.ask_to_stop())
    signal.signal(signal.SIGINT, lambda *_: launcher.interrupt())
    if launcher.wait_ready(lambda _: print_records(follower.poll())):
        while launcher.exit_code() is None:
            print_records(follower.poll())
            time.sleep(0.2)
    print_records(follower.poll())
    if launcher.wait():
        raise typer.Exit(exit_codes.FAILED)
