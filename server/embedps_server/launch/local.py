"""`LocalCluster`: a whole cluster on this machine, for as long as a program needs it."""

import operator
import os
import shutil
import socket
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Self, get_args

from embedps._core.errors import InvalidArgument
from embedps_server.config import MAX_SHARDS, Durability
from embedps_server.launch.launcher import Launcher
from embedps_server.launch.settings import (
    ClusterSettings,
    LaunchSettings,
    NodeSettings,
    check_replicas,
    check_token,
    checkpoint_location,
    read_token_digest,
)
from embedps_server.launch.site_map_file import recall_site_map
from embedps_server.machine.addresses import LOOPBACK, join_address, reserve_ports

# For the replicas that a scaling adds. Beyond these they take any that are free.
_SPARE_PORTS = 16


class _Default(int):
    """Tells a number that was left out from the same one given."""


_TWO = _Default(2)


class LocalCluster:
    """A real Ray cluster on loopback, ready when the constructor returns.

    It runs in child processes that end with the `with` block, with `stop()`, or with this process,
    however that dies. The caller's own Ray and environment are left alone.

    Args:
        shards: How many shard processes hold the rows. By default as many as `data_dir` had last time, or 2.
        data_dir: Where tables and logs are kept; a cluster started on it again has the same tables.
            By default a temporary folder, removed at the end.
        checkpoint_dir: A path or a pyarrow URI. By default `checkpoints` inside `data_dir`.
        durability: `"journal"`, `"fsync"` or `"none"`.
        token: What clients must present. By default none is asked for.
        read_token: A second one, with which clients may only read.
        replicas: How many processes hold each shard, each in a folder of its own. By default as many as
            `data_dir` had last time, or 1.
        min_replicas: With fewer of a shard's replicas in step, changes wait.

    Attributes:
        address: What to give `embedps.connect`.
        data_dir: The folder in use.
    """

    address: str
    data_dir: Path

    def __init__(
        self,
        shards: int = _TWO,
        data_dir: str | Path | None = None,
        checkpoint_dir: str | Path | None = None,
        durability: Durability = "journal",
        token: str | None = None,
        read_token: str | None = None,
        replicas: int | None = None,
        min_replicas: int = 1,
    ) -> None:
        _check_arguments(shards, durability, token)
        stored = None if data_dir is None else recall_site_map(Path(data_dir).expanduser())
        last_shards, last_replicas = stored.present.size if stored else (shards, 1)
        shards = int(operator.index(last_shards if shards is _TWO else shards))
        replicas, digest = (
            last_replicas if replicas is None else replicas,
            read_token_digest(read_token, token),
        )
        check_replicas(replicas, min_replicas, durability)
        replicas, min_replicas = operator.index(replicas), operator.index(min_replicas)
        offsets = {0, *(stored.offsets() if stored else ())}
        port, reservations = reserve_ports(1 + max(shards * replicas, *offsets) + _SPARE_PORTS)
        temporary = data_dir is None
        folder = tempfile.mkdtemp(prefix="embedps-data-") if data_dir is None else data_dir
        self.data_dir = Path(folder).expanduser().resolve()
        self.address = join_address(LOOPBACK, port)
        launch = LaunchSettings(
            NodeSettings(str(self.data_dir), token=token),
            ClusterSettings(
                shards,
                port,
                checkpoint_location(checkpoint_dir, self.data_dir),
                durability,
                read_token_digest=digest,
                replicas=replicas,
                min_replicas=min_replicas,
            ),
            owner=os.getpid(),
            temporary=temporary,
        )
        launcher = Launcher(launch)
        self._stop = weakref.finalize(self, _stop, launcher, reservations, launch)
        _running.add(self)
        try:
            launcher.wait_ready(lambda text: print(f"embedps: {text}", file=sys.stderr, flush=True))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Snapshot the shards and end every process. Calling it again does nothing."""
        _running.discard(self)
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<LocalCluster {'at' if self._stop.alive else 'stopped, was at'} {self.address}>"


# Keeps `connect(LocalCluster().address)` from losing its cluster to the garbage collector.
_running: set[LocalCluster] = set()


def _check_arguments(shards: int, durability: str, token: str | None) -> None:
    if not hasattr(shards, "__index__") or not 1 <= shards <= MAX_SHARDS:
        raise InvalidArgument(f"shards must be an integer from 1 to {MAX_SHARDS}, got {shards!r}")
    if durability not in get_args(Durability):
        raise InvalidArgument(
            f"durability must be one of {', '.join(get_args(Durability))}, got {durability!r}"
        )
    check_token(token)


def _stop(launcher: Launcher, reservations: list[socket.socket], launch: LaunchSettings) -> None:
    if os.getpid() != launch.owner:
        return  # A fork of the owner: the cluster is not its to stop.
    launcher.stop()
    for reservation in reservations:
        reservation.close()
    if launch.temporary:
        shutil.rmtree(launch.node.data_dir, ignore_errors=True)
