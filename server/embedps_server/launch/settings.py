"""What a node is started with. It travels as JSON, through pipes, never arguments."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from embedps._core.errors import InvalidArgument
from embedps_server.config import MAX_REPLICAS, Durability, EtcdAccess, Security, digest_of
from embedps_server.machine.addresses import join_address, split_address

COORDINATOR = "coordinator"
DEFAULT_REPAIR_SECONDS = 300.0
_ETCD_PORT = 2379


@dataclass(frozen=True)
class NodeSettings:
    """What differs from one machine to the next. Paths are absolute."""

    data_dir: str
    # What the servers bind, and the name or address by which others reach them.
    host: str = "127.0.0.1"
    advertise: str = "127.0.0.1"
    # Whether clients that reach the coordinator over loopback find this node's shards there too.
    on_loopback: bool = False
    token: str | None = field(default=None, repr=False)
    cert_file: str | None = None
    key_file: str | None = None
    ca_file: str | None = None
    memory_budget: int | None = None
    zone: str = ""
    # The ports that a joined node's replicas may have. With none, any.
    ports: list[int] = field(default_factory=list)
    # As in `EtcdAccess`. Each node has its own, since the join port is not encrypted.
    etcd_ca_file: str | None = None
    etcd_cert_file: str | None = None
    etcd_key_file: str | None = None
    etcd_user: str | None = None
    etcd_password: str | None = field(default=None, repr=False)

    @property
    def logs(self) -> Path:
        return Path(self.data_dir, "logs")

    def security(self, cluster: "ClusterSettings") -> Security:
        files = (self.cert_file, self.key_file, self.ca_file)
        cert, key, ca = (Path(file) if file else None for file in files)
        return Security(self.token, cert, key, ca, cluster.read_token_digest)

    def etcd(self, cluster: "ClusterSettings") -> EtcdAccess | None:
        if cluster.catalog is None:
            return None
        return replace(
            parse_catalog(cluster.catalog),
            ca_file=self.etcd_ca_file,
            cert_file=self.etcd_cert_file,
            key_file=self.etcd_key_file,
            user=self.etcd_user,
            password=self.etcd_password,
        )


@dataclass(frozen=True)
class ClusterSettings:
    """What the head decides for all. Once a cluster has been scaled, its numbers are the catalog's."""

    shards: int
    port: int
    checkpoint_dir: str
    durability: Durability = "journal"
    metrics_port: int | None = None
    # Joined nodes that hold the shards. With 0, the head holds them.
    nodes: int = 0
    # Where those nodes report.
    join_port: int = 0
    # A Ray cluster that someone else runs, to deploy onto.
    ray_address: str | None = None
    # Unset, each shard takes a free port for plain sockets.
    socket_port: int | None = None
    read_token_digest: str = field(default="", repr=False)
    replicas: int = 1
    min_replicas: int = 1
    # Seconds for which a node may be away before its seats go to others.
    repair_after: float = DEFAULT_REPAIR_SECONDS
    # As etcd://host:port/name. Unset, it is a file on the head.
    catalog: str | None = None

    def ports_at(self, offset: int) -> list[int]:
        """Those of the replica with this `Post.offset`."""
        return [first + offset for first in (self.port, self.metrics_port, self.socket_port) if first]


@dataclass(frozen=True)
class LaunchSettings:
    """A head, which has `cluster`, or a node that joins the one at any of `heads`."""

    node: NodeSettings
    cluster: ClusterSettings | None = None
    heads: list[str] = field(default_factory=list)
    # What a head and its nodes know each other by.
    join_token: str = field(default="", repr=False)
    # Where the node answers probes, and serves its processes' metrics.
    http_port: int | None = None
    # The process with which this node ends; None if it is detached.
    owner: int | None = None
    # Whether the data folder goes when the node does.
    temporary: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "LaunchSettings":
        fields = json.loads(text)
        node, cluster = fields.pop("node"), fields.pop("cluster")
        return cls(NodeSettings(**node), ClusterSettings(**cluster) if cluster else None, **fields)


def checkpoint_location(checkpoint_dir: str | Path | None, data_dir: Path) -> str:
    if checkpoint_dir is None:
        return str(data_dir / "checkpoints")
    if "://" in str(checkpoint_dir):
        return str(checkpoint_dir)
    return str(Path(checkpoint_dir).expanduser().resolve())


def check_replicas(replicas: int, min_replicas: int, durability: str) -> None:
    for name, count in (("replicas", replicas), ("min_replicas", min_replicas)):
        if not hasattr(count, "__index__") or not 1 <= count <= MAX_REPLICAS:
            raise InvalidArgument(f"{name} must be an integer from 1 to {MAX_REPLICAS}, got {count!r}")
    if min_replicas > replicas:
        raise InvalidArgument(f"{min_replicas} replicas can never be in step, since a shard has {replicas}")
    if replicas > 1 and durability == "none":
        raise InvalidArgument(
            f'{replicas} replicas need durability "journal" or "fsync": they catch up from the journal'
        )


def parse_catalog(url: str) -> EtcdAccess:
    # Not echoed, since it may hold a password.
    if "@" in url:
        raise InvalidArgument("--catalog takes no user or password: use --etcd-user and --etcd-password-file")
    match = re.fullmatch(r"etcd://([^/\s,]+(?:,[^/\s,]+)*)/([\w.-]{1,128})", url, re.ASCII)
    if not match:
        raise InvalidArgument(
            f"expected a catalog as etcd://HOST:PORT,HOST:PORT/NAME, where the name has only letters, "
            f"digits and _.-; got {url!r}"
        )
    endpoints = (join_address(*split_address(each, _ETCD_PORT)) for each in match[1].split(","))
    return EtcdAccess(tuple(endpoints), match[2])


def check_token(token: str | None) -> None:
    # It travels in a gRPC header.
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,1024}", token)):
        raise InvalidArgument("a token must be 1 to 1,024 ASCII characters, with no spaces or line breaks")


def read_token_digest(read_token: str | None, token: str | None) -> str:
    check_token(read_token)
    if read_token is None:
        return ""
    if token is None or token == read_token:
        raise InvalidArgument("a read token needs a token too, and another one: or anyone could make changes")
    return digest_of(read_token)
