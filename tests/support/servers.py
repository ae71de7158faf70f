"""A cluster's real gRPC servers inside the test's own process, without Ray. It starts in milliseconds."""

import shutil
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from embedps import Unavailable
from embedps.v1.storage_pb2 import Move
from embedps_server.config import CoordinatorConfig, Listener, Security, ShardAddress, ShardConfig
from embedps_server.coordinator.server import CoordinatorServer
from embedps_server.machine.addresses import LOOPBACK, reserve_ports
from embedps_server.machine.machine import Machine
from embedps_server.shard.server import ShardServer


def _stop(server, snapshot):
    if server is not None:
        if not snapshot:
            storage = server._shard.storage
            storage.close = lambda _snapshot, close=storage.close: close(False)
        server.stop()


@dataclass
class Guest:
    config: ShardConfig
    advertised: ShardAddress
    machine: Machine
    server: ShardServer | None = None

    def start(self):
        self.server = ShardServer(self.config, machine=self.machine)

    def stop(self):
        server, self.server = self.server, None
        _stop(server, snapshot=False)

    def discard(self):
        self.stop()
        shutil.rmtree(self.config.folder, ignore_errors=True)


class Servers:
    """`with Servers(shards=3) as servers, embedps.connect(servers.address) as client: ...`

    `proxy(index, address)` returns where the coordinator and clients are to reach that shard instead.
    With `replicas`, "shard" stands for a seat: replica 0 of each shard, then replica 1 of each.
    Ports stay the same when a server is stopped and started again. It follows a scaling or a move as the
    launcher would, and the attributes are then those of the new shards.

    Attributes:
        address: The coordinator's.
        shards, coordinator: The `ShardServer`s and the `CoordinatorServer`; None while stopped.
        shard_addresses: Where the shards themselves listen.
        shard_configs, coordinator_config: What they are started with. With `metrics=True`, each
            `.listener.metrics_port` is set.
        guests: A scaling's new shards until it is decided, and a moving one's successor, as `Guest`s.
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
        self.shards, self.coordinator, self._proxy = [None] * shards, None, proxy
        self._lock, self.guests, self._has_moved = threading.RLock(), {}, False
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
            self._template = self.shard_configs[0]
            self._advertised = [ShardAddress(proxy(*each)) for each in enumerate(self.shard_addresses)]
            self.coordinator_config = CoordinatorConfig(
                own,
                self.data_dir / "coordinator",
                tuple(self._advertised),
                min_replicas=min_replicas,
                etcd=etcd,
                address=self.address,
                **shared,
            )
            self._ports = stack.enter_context(ExitStack())
            stack.callback(self._stop_shards)
            for index in range(shards):
                self.start_shard(index)
            self.start_coordinator()
            stack.callback(self.stop_coordinator)
            stopping = threading.Event()
            launcher = threading.Thread(target=self._launch, args=(stopping,), daemon=True)
            launcher.start()
            stack.callback(launcher.join)
            stack.callback(stopping.set)
            self._running = stack.pop_all()

    def start_shard(self, index, machine=None):
        with self._lock:
            self.shards[index] = ShardServer(self.shard_configs[index], machine=machine or self._machine)

    def stop_shard(self, index, snapshot=True):
        """Without the last snapshot, its folder is left as by a kill between two calls."""
        with self._lock:
            server, self.shards[index] = self.shards[index], None
        _stop(server, snapshot)

    def _stop_shards(self):
        for guest in self.guests.values():
            guest.stop()
        for index in reversed(range(len(self.shards))):
            self.stop_shard(index)

    def _launch(self, stopping):
        while not stopping.wait(0.05):
            self.follow()

    def follow(self):
        """Once it returns, the attributes are what the catalog says."""
        with self._lock, suppress(Unavailable):
            if (
                (coordinator := self.coordinator)
                and (lineup := coordinator.lineup())
                and self._is_new(lineup)
            ):
                self._follow(coordinator, lineup)

    def _is_new(self, lineup):
        return lineup.is_scaled or lineup.move or self.guests or self._has_moved

    def _follow(self, coordinator, lineup):
        present, coming, move = lineup[:3]
        if present.epoch != self.shard_configs[0].epoch:
            self._drop_from(0)
        self._drop_from(present.seats)
        for seat in range(len(self.shards), present.seats):
            self._take(seat, self.guests.pop((present.epoch, seat), None) or self._guest(present, seat))
        coordinator.relocate(self._advertised, present.epoch)
        wanted = {(coming.epoch, seat): (coming, seat) for seat in range(coming.seats)} if coming else {}
        if move is not None:
            seat = move.replica * present.shards + move.shard
            if move.stage == Move.DONE:
                return self._end_move(coordinator, present, seat, move)
            wanted["arrival"] = present._replace(replicas=max(present.replicas, 2)), seat
        for key in self.guests.keys() - wanted.keys():
            self.guests.pop(key).discard()
        for key in wanted.keys() - self.guests.keys():
            self.guests[key] = self._guest(*wanted[key])
        if coming:
            coordinator.relocate([self.guests[key].advertised for key in wanted], coming.epoch)
        if move is not None:
            coordinator.relocate_arrival(self.guests["arrival"].advertised)

    def _end_move(self, coordinator, present, seat, move):
        if guest := self.guests.pop("arrival", None):
            self._has_moved, former = True, self._seated(seat)
            self._take(seat, guest)
            former.discard()
        coordinator.relocate(self._advertised, present.epoch)
        coordinator.end_move(move)

    def _guest(self, formation, seat):
        port, (reservation,) = reserve_ports(1)
        self._ports.enter_context(reservation)
        config = replace(
            self._template,
            index=seat % formation.shards,
            shards=formation.shards,
            replica=seat // formation.shards,
            replicas=formation.replicas,
            epoch=formation.epoch,
            listener=Listener(LOOPBACK, port),
            folder=self.data_dir / f"shard-{seat}-epoch-{formation.epoch}-{port}",
        )
        guest = Guest(config, ShardAddress(self._proxy(seat, f"{LOOPBACK}:{port}")), self._machine)
        guest.start()
        return guest

    def _seated(self, seat):
        return Guest(self.shard_configs[seat], self._advertised[seat], self._machine, self.shards[seat])

    def _take(self, seat, guest):
        self.shards[seat : seat + 1], self.shard_configs[seat : seat + 1] = [guest.server], [guest.config]
        self._advertised[seat : seat + 1] = [guest.advertised]
        self.shard_addresses[seat : seat + 1] = [f"{LOOPBACK}:{guest.config.listener.port}"]

    def _drop_from(self, first):
        for seat in range(first, len(self.shards)):
            self._seated(seat).discard()
        del (
            self.shards[first:],
            self.shard_configs[first:],
            self._advertised[first:],
            self.shard_addresses[first:],
        )

    def restart_shard(self, index, snapshot=False):
        self.stop_shard(index, snapshot)
        self.start_shard(index)

    def start_coordinator(self):
        self.coordinator = CoordinatorServer(self.coordinator_config, machine=self._machine)

    def stop_coordinator(self):
        server, self.coordinator = self.coordinator, None
        if server is not None:
            server.stop()

    def restart_coordinator(self):
        self.stop_coordinator()
        self.start_coordinator()

    def stop(self):
        self._running.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
