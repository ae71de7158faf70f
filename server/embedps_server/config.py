"""What a shard or coordinator process is started with."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from embedps._core.limits import MAX_REPLICAS as MAX_REPLICAS
from embedps._core.limits import MAX_SHARDS as MAX_SHARDS

Durability = Literal["journal", "fsync", "none"]
FIRST_EPOCH = 1
# Carries `Catalog.tenure` to the shards.
TENURE_HEADER = "embedps-tenure"


@dataclass(frozen=True)
class Security:
    token: str | None = field(default=None, repr=False)
    # PEM files. With a certificate, the process serves TLS only.
    cert_file: Path | None = None
    key_file: Path | None = None
    # What it verifies the other processes against; the certificate itself if unset.
    ca_file: Path | None = None
    # Of the second token, which may only read. The head sends nodes this, and not the token.
    read_token_digest: str = field(default="", repr=False)

    @property
    def trusted(self) -> Path | None:
        return self.ca_file or self.cert_file


@dataclass(frozen=True)
class EtcdAccess:
    # host:port of its members.
    endpoints: tuple[str, ...]
    # Tells this cluster's keys from others'.
    name: str
    # PEM files. With `ca_file`, etcd is reached by TLS.
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @property
    def url(self) -> str:
        return f"etcd://{','.join(self.endpoints)}/{self.name}"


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
    # Where the coordinator and clients reach a replica. Empty while it has no place.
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
    # Its number, and how many the shard has.
    replica: int = 0
    replicas: int = 1
    # Each number of shards that a cluster has had is an epoch, with processes and folders of its own.
    epoch: int = FIRST_EPOCH


@dataclass(frozen=True)
class CoordinatorConfig:
    listener: Listener
    folder: Path
    # Replica 0 of each shard, then replica 1 of each, and so on. A replica's position is its "seat".
    shards: tuple[ShardAddress, ...]
    # An absolute path or a pyarrow URI that every node can reach.
    checkpoint_dir: str
    durability: Durability = "journal"
    security: Security = Security()
    replicas: int = 1
    min_replicas: int = 1
    # Unset, the catalog is a file in `folder`.
    etcd: EtcdAccess | None = None
    # With etcd: the host:port at which the other coordinators and clients reach this one.
    address: str = ""
    # Of `shards`. Once there is a catalog, that has the say on the epoch and on both numbers.
    epoch: int = FIRST_EPOCH

    @property
    def shard_count(self) -> int:
        return len(self.shards) // self.replicas
