"""A cluster's real gRPC servers inside the test's own process, without Ray. It starts in milliseconds."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from embedps_server.config import CoordinatorConfig, Listener, Security, ShardAddress, ShardConfig
from embedps_server.coordinator.server import CoordinatorServer
from embedps_server.machine.addresses import LOOPBACK, reserve_ports
from embedps_server.machine.machine import Machine
from embedps_server.shard.server import ShardServer


class Servers:
    """`with Servers(shards=3) as servers, embedps.connect(servers.address) as client: ...`

    `proxy(index, address)` returns where the coordinator and clients are to reach that shard instead.
    With `replicas`, "shard" stands for a seat: replica 0 of each shard, then replica 1 of each.
    Ports stay the same when a server is stopped and started again.

    Attributes:
        address: The coordinator's.
        shards, coordinator: The `ShardServer`s and the `CoordinatorServer`; None while stopped.
        shard_addresses: Where the shards themselves listen.
        shard_configs, coordinator_config: What they are started with. With `metrics=True`, each
            `.listener.metrics_port` is set.
    """

    def __init__(
        self,
        shards=2,
        *,
        data_dir=None,
        checkpoint_dir=None,
        durability="journal",
        security=None,
        memory_budget=None,
        metrics=False,
        proxy=lambda index, address: address,
        disk=None,
        replicas=1,
        min_replicas=1,
        etcd=None,
    ):
        count, shards = shards, shards * replicas
        self._machine = Machine(disk=disk) if disk else Machine()
        self.shards, self.coordinator = [None] * shards, None
        with ExitStack() as stack:
            if data_dir is None:
                data_dir = tempfile.mkdtemp(prefix="embedps-test-")
                stack.callback(shutil.rmtree, data_dir, ignore_errors=True)
            self.data_dir = Path(data_dir)
            self.checkpoint_dir = str(checkpoint_dir or self.data_dir / "checkpoints")
            first, reservations = reserve_ports(2 * (1 + shards))
            for reservation in reservations:
                stack.enter_context(reservation)
            own, *listeners = (
                Listener(LOOPBACK, port, port + 1 if metrics else None)
                for port in range(first, first + len(reservations), 2)
            )
            self.address = f"{LOOPBACK}:{own.port}"
            self.shard_addresses = [f"{LOOPBACK}:{listener.port}" for listener in listeners]
            shared = {
                "checkpoint_dir": self.checkpoint_dir,
                "durability": durability,
                "replicas": replicas,
                "security": security or Security(),
            }
            self.shard_configs = [
                ShardConfig(
                    index % count,
                    count,
                    listener,
                    self.data_dir / f"shard-{index}",
                    replica=index // count,
                    memory_budget=memory_budget,
                    neighbours=shards,
                    **shared,
                )
                for index, listener in enumerate(listeners)
            ]
            advertised = tuple(ShardAddress(proxy(*each)) for each in enumerate(self.shard_addresses))
            self.coordinator_config = CoordinatorConfig(
                own,
                self.data_dir / "coordinator",
                advertised,
                min_replicas=min_replicas,
                etcd=etcd,
                address=self.address,
                **shared,
            )
            for index in range(shards):
                self.start_shard(index)
                stack.callback(self.stop_shard, index)
            self.start_coordinator()
            stack.callback(self.stop_coordinator)
            self._running = stack.pop_all()

    def start_shard(self, index, machine=None):
        self.shards[index] = ShardServer(self.shard_configs[index], machine=machine or self._machine)

    def stop_shard(self, index, snapshot=True):
        """Without the last snapshot, its folder is left as by a kill between two calls."""
        server, self.shards[index] = self.shards[index], None
        if server is not None:
            if not snapshot:
                storage = server._shard.storage
                storage.close = lambda _snapshot, close=storage.close: close(False)
            server.stop()

    def restart_shard(self, index, snapshot=False):
        self.stop_shard(index, snapshot)
        self.start_shard(index)

    def start_coordinator(self):
        self.coordinator = CoordinatorServer(self.coordinator_config, machine=self._machine)

    def stop_coordinator(self):
        server, self.coordinator = self.coordinator, None
        if server is not None:
            server.stop()

    def stop(self):
        self._running.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
