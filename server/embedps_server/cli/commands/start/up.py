"""psctl up: start a cluster, or its head."""

import math
import os
import re
import socket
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
from embedps_server.cli.options import DEFAULT_PORT, TokenFile, read_token
from embedps_server.cli.output import printer
from embedps_server.config import MAX_REPLICAS, MAX_SHARDS, Durability
from embedps_server.launch.settings import (
    DEFAULT_REPAIR_SECONDS,
    ClusterSettings,
    LaunchSettings,
    check_replicas,
    checkpoint_location,
    parse_catalog,
    read_token_digest,
)
from embedps_server.machine import addresses

DEFAULT_SHARDS = 2
# Such as s3:/bucket or s3//bucket.
_ALMOST_A_URI = re.compile(r"\w+:(?!//)|\w+//")


def up(
    shards: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_SHARDS, metavar="N", help="How many shards. Default: as many as last time, or 2."
        ),
    ] = None,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="The address to listen on; 0.0.0.0 for all.")
    ] = addresses.LOOPBACK,
    port: Annotated[
        int,
        typer.Option(
            "--port",
            min=1,
            max=65535,
            metavar="PORT",
            help="The coordinator's port. The replicas have the next ones.",
        ),
    ] = DEFAULT_PORT,
    data_dir: DataDir = Path("embedps-data"),
    checkpoint_dir: Annotated[
        str | None,
        typer.Option(
            metavar="PATH|URI",
            help="Where checkpoints go. All nodes must share it. Default: inside the data folder.",
        ),
    ] = None,
    durability: Annotated[
        Durability,
        typer.Option(
            help="What an acknowledged change survives: a killed process (journal), "
            "a power cut too (fsync), or neither (none)."
        ),
    ] = "journal",
    detach: Detach = False,
    nodes: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Wait for this many nodes to run psctl join, and put the shards on them."
        ),
    ] = 0,
    advertise: Advertise = None,
    join_port: Annotated[
        int | None,
        typer.Option(
            "--join-port",
            "--ray-port",
            min=1,
            max=65535,
            metavar="PORT",
            help=f"The port that nodes join. Default: {DEFAULT_JOIN_PORT}.",
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Deploy onto this existing Ray cluster, and return. Run it on one of its nodes.",
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            metavar="PORT",
            help="Serve Prometheus metrics on this port. The replicas have the next ones.",
        ),
    ] = None,
    socket_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            metavar="PORT",
            help="Replicas serve rows over plain TCP on the ports after this one. Default: any free ports.",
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
    tls_ca: TlsCa = None,
    replicas: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_REPLICAS, metavar="N", help="Copies of each shard. Default: as last time, or 1."
        ),
    ] = None,
    min_replicas: Annotated[
        int,
        typer.Option(
            min=1,
            max=MAX_REPLICAS,
            metavar="N",
            help="Changes to a shard wait while fewer of its replicas are up to date.",
        ),
    ] = 1,
    repair_after: Annotated[
        float | None,
        typer.Option(
            min=10,
            metavar="SECONDS",
            help="Rebuild a node's replicas on others once it has been away this long. "
            f"Default: {DEFAULT_REPAIR_SECONDS:g}.",
        ),
    ] = None,
    catalog: Annotated[
        str | None,
        typer.Option(
            metavar="etcd://HOST:PORT,.../NAME",
            help="Keep the list of tables and primaries in etcd, so that any node can take over as the "
            "coordinator. Default: a file in the data folder.",
        ),
    ] = None,
    etcd_ca: EtcdCa = None,
    etcd_cert: EtcdCert = None,
    etcd_key: EtcdKey = None,
    etcd_user: EtcdUser = None,
    etcd_password_file: EtcdPasswordFile = None,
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
    node = with_etcd(node, (etcd_ca, etcd_cert, etcd_key), etcd_user, etcd_password_file)
    if catalog is None and (etcd_ca or etcd_user):
        raise InvalidArgument("the options for etcd need --catalog")
    from embedps_server.launch.site_map_file import recall_site_map

    stored = recall_site_map(node.data_dir)
    last_shards, last_replicas = stored.present.size if stored else (DEFAULT_SHARDS, 1)
    cluster = ClusterSettings(
        shards=shards or last_shards,
        replicas=replicas or last_replicas,
        min_replicas=min_replicas,
        repair_after=repair_after or DEFAULT_REPAIR_SECONDS,
        catalog=None if catalog is None else parse_catalog(catalog).url,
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
    _check_replication(cluster, repair_after, last_replicas if stored and stored.sizes else None)
    offsets = stored.offsets() if stored and stored.sizes else range(1, 1 + cluster.shards * cluster.replicas)
    _check_ports(cluster, {0, *offsets}, http_port)
    if (nodes or ray_address) and checkpoint_dir is None:
        printer.note("note: checkpoints need a --checkpoint-dir that every node shares")
    if _ALMOST_A_URI.match(checkpoint_dir or ""):
        printer.note("warning: --checkpoint-dir is taken as a local folder; a URI begins like s3://bucket")
    join_token = join_token_from(join_token_file, token) if joinable else ""
    owner = None if detach else os.getpid()
    run_node(LaunchSettings(node, cluster, join_token=join_token, http_port=http_port, owner=owner))


def _check_replication(cluster: ClusterSettings, repair_after: float | None, scaled_to: int | None) -> None:
    """`scaled_to` is the present number of replicas, if the cluster has ever been scaled."""
    is_scaled = scaled_to is not None
    check_replicas(scaled_to or cluster.replicas, cluster.min_replicas, cluster.durability)
    if cluster.ray_address and (cluster.replicas > 1 or cluster.catalog):
        raise InvalidArgument("--ray-address goes with neither --replicas nor --catalog: use psctl join")
    if 0 < cluster.nodes < cluster.replicas and not is_scaled:
        raise InvalidArgument(f"{cluster.replicas} replicas need a node each, but --nodes is {cluster.nodes}")
    if repair_after is not None and not (cluster.nodes and (cluster.replicas > 1 or is_scaled)):
        raise InvalidArgument("--repair-after moves replicas between nodes: it needs --nodes and --replicas")
    if math.isnan(cluster.repair_after):
        raise InvalidArgument("--repair-after takes a number of seconds, or inf for never")


def _check_ports(cluster: ClusterSettings, offsets: set[int], http_port: int | None) -> None:
    ports = [port for offset in offsets for port in cluster.ports_at(offset)]
    ports += filter(None, (cluster.join_port, http_port))
    if max(ports) > 65535 or len(set(ports)) < len(ports):
        raise InvalidArgument(
            f"--port, --metrics-port and --socket-port each begin a run of {1 + max(offsets)} ports, "
            "which must end by 65535 and overlap neither each other nor --join-port or --http-port"
        )
