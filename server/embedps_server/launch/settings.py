"""What a node is started with. It travels as JSON, through pipes, never arguments."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from embedps._core.errors import InvalidArgument
from embedps_server.config import Durability, Security, digest_of

COORDINATOR = "coordinator"
MAX_SHARDS = 1024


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

    @property
    def logs(self) -> Path:
        return Path(self.data_dir, "logs")

    def security(self, cluster: "ClusterSettings") -> Security:
        files = (self.cert_file, self.key_file, self.ca_file)
        cert, key, ca = (Path(file) if file else None for file in files)
        return Security(self.token, cert, key, ca, cluster.read_token_digest)


@dataclass(frozen=True)
class ClusterSettings:
    """What the head decides for all. Shard i listens on `port + 1 + i`, and likewise for the other ports."""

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


@dataclass(frozen=True)
class LaunchSettings:
    """A head, which has `cluster`, or a node that joins the one at `head`."""

    node: NodeSettings
    cluster: ClusterSettings | None = None
    head: str | None = None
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


def shard_name(index: int) -> str:
    """The name of a shard's actor, folder and log."""
    return f"shard-{index}"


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
