"""What a shard or coordinator process is started with."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Durability = Literal["journal", "fsync", "none"]
# The version of the placement. There is only one until shards can be added to a running cluster.
EPOCH = 1


@dataclass(frozen=True)
class Security:
    token: str | None = field(default=None, repr=False)
    # PEM files. With a certificate, the process serves TLS only.
    cert_file: Path | None = None
    key_file: Path | None = None
    # What the coordinator verifies shards against; the certificate itself if unset.
    ca_file: Path | None = None
    # Of the second token, which may only read. The head sends nodes this, and not the token.
    read_token_digest: str = field(default="", repr=False)


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass(frozen=True)
class Listener:
    host: str
    # Fixed, so that clients find a restarted process where it was. 0 takes any that is free.
    port: int
    metrics_port: int | None = None
    # A shard's, for plain sockets. Clients ask for it, so 0, which takes any that is free, will do.
    socket_port: int = 0


@dataclass(frozen=True)
class ShardAddress:
    # Where the coordinator and clients reach the shard.
    address: str
    # Where clients that reached the coordinator over loopback do, if its port is published there.
    loopback_address: str = ""


@dataclass(frozen=True)
class ShardConfig:
    index: int
    shards: int
    listener: Listener
    folder: Path
    # The same as the coordinator's: a shard takes no path from a request.
    checkpoint_dir: str
    durability: Durability = "journal"
    security: Security = Security()
    # Bytes that tables may take. Unset: a share of the machine's or the container's memory.
    memory_budget: int | None = None
    # Shards on this machine, which share that default.
    neighbours: int = 1
    node: str = ""


@dataclass(frozen=True)
class CoordinatorConfig:
    listener: Listener
    folder: Path
    shards: tuple[ShardAddress, ...]
    # An absolute path or a pyarrow URI that every node can reach.
    checkpoint_dir: str
    durability: Durability = "journal"
    security: Security = Security()
