"""`LocalCluster`: a whole cluster on this machine, for as long as a program needs it."""

import operator
import os
import secrets
import shutil
import socket
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Self, get_args

from ..service.config import Durability
from .addresses import LOOPBACK, join_address, reserve_ports
from .errors import ClusterError, invalid
from .launcher import Launcher
from .settings import MAX_SHARDS, ClusterSettings, NodeSettings, Plan, check_token, checkpoint_location


class LocalCluster:
    """A real Ray cluster on loopback, ready when the constructor returns.

    It runs in child processes that end with the `with` block, with `stop()`, or with this process,
    however that dies. The caller's own Ray and environment are left alone.

    Args:
        shards: How many shard processes hold the rows.
        data_dir: Where tables and logs are kept; a cluster started on it again has the same tables.
            By default a temporary folder, removed at the end.
        checkpoint_dir: A path or a pyarrow URI. By default `checkpoints` inside `data_dir`.
        durability: `"journal"`, `"fsync"` or `"none"`.
        token: What clients must present. By default none is asked for.

    Attributes:
        address: What to give `embedps.connect`.
        data_dir: The folder in use.
    """

    address: str
    data_dir: Path

    def __init__(
        self,
        shards: int = 2,
        data_dir: str | Path | None = None,
        checkpoint_dir: str | Path | None = None,
        durability: Durability = "journal",
        token: str | None = None,
    ) -> None:
        try:
            _check_arguments(shards, durability, token)
            self._start(operator.index(shards), data_dir, checkpoint_dir, durability, token)
        except ClusterError as error:
            import embedps

            raise getattr(embedps, error.kind, embedps.Error)(error.message) from None

    def _start(
        self,
        shards: int,
        data_dir: str | Path | None,
        checkpoint_dir: str | Path | None,
        durability: Durability,
        token: str | None,
    ) -> None:
        port, reservations = reserve_ports(1 + shards)
        temporary = data_dir is None
        folder = tempfile.mkdtemp(prefix="embedps-data-") if data_dir is None else data_dir
        self.data_dir = Path(folder).expanduser().resolve()
        self.address = join_address(LOOPBACK, port)
        plan = Plan(
            NodeSettings(str(self.data_dir), token=token),
            ClusterSettings(shards, port, checkpoint_location(checkpoint_dir, self.data_dir), durability),
            ray_token=secrets.token_hex(32),
            owner=os.getpid(),
            temporary=temporary,
        )
        launcher = Launcher(plan)
        self._stop = weakref.finalize(self, _stop, launcher, reservations, plan)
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
        raise invalid(f"shards must be an integer from 1 to {MAX_SHARDS}, got {shards!r}")
    if durability not in get_args(Durability):
        raise invalid(f"durability must be one of {', '.join(get_args(Durability))}, got {durability!r}")
    check_token(token)


def _stop(launcher: Launcher, reservations: list[socket.socket], plan: Plan) -> None:
    if os.getpid() != plan.owner:
        return  # A fork of the owner: the cluster is not its to stop.
    launcher.stop()
    for reservation in reservations:
        reservation.close()
    if plan.temporary:
        shutil.rmtree(plan.node.data_dir, ignore_errors=True)
