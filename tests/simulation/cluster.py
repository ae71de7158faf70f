"""The real shards, coordinators and clients, each on a simulated machine of its own."""

import base64
import contextlib
import zlib
from pathlib import Path
from random import Random

from greenlet import GreenletExit

import embedps
from embedps._transport.connection import Connection
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps.v1.coordinator_pb2 import PromoteReplicaRequest
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import (
    FIRST_EPOCH,
    CoordinatorConfig,
    EtcdAccess,
    Listener,
    ShardAddress,
    ShardConfig,
)
from embedps_server.coordinator.catalog import read_catalog
from embedps_server.coordinator.etcd_catalog import EtcdCatalog
from embedps_server.coordinator.front import Front
from embedps_server.coordinator.office import Office
from embedps_server.lineup import Formation
from embedps_server.log.life_file import read_life
from embedps_server.machine.machine import Machine
from embedps_server.shard.services import ShardServices
from tests.simulation.disks import SHARED, Drive, MemoryDisk
from tests.simulation.model_etcd import ModelEtcd
from tests.simulation.network import Network
from tests.simulation.scheduler import ClientThreads, Process, Signal
from tests.simulation.seating import Seating

FOLDER, _NOWHERE = Path("/data"), Listener("", 0)
# Clients wait through any run of faults.
_TIMEOUT = 600.0


class Node:
    """A drive, and the server that runs from it."""

    def __init__(self, cluster, name, serve):
        self._cluster, self.name, self._serve = cluster, name, serve
        self.drive, self.process, self.server = Drive(), None, None
        # It is called before each change to the disk.
        self.before_change = lambda: None
        # Of a replica.
        self.epoch = self.shard = None
        self.is_removed = False

    @property
    def is_up(self):
        return self.process is not None and self.process.is_alive

    def start(self):
        if self.is_up or self.is_removed:
            return
        cluster = self._cluster
        self.process = process = cluster.new_process(self.name)
        cluster.network.dark.discard(self.name)
        disk = MemoryDisk(process, self.drive, cluster.shared, lambda: self.before_change())
        random, opener = Random(cluster.random.getrandbits(64)), cluster.network.opener(process)
        self.server = None

        def halt(reason):
            if not process.is_alive:
                raise GreenletExit
            raise Halted(f"{self.name}: {reason}")

        def run():
            machine = Machine(process, random, disk, Signal(process), halt, opener, lambda: 1 << 40)
            self.server, services = self._serve(machine)
            cluster.network.listen(process, services)

        process.spawn(run)

    def kill(self):
        if self.is_up:
            self.process.die()

    def disk(self):
        """For looking at its files."""
        return MemoryDisk(self._cluster.observer, self.drive, None, None)

    def stored_life(self):
        stored = read_life(self.disk(), FOLDER)
        return stored.life if stored else 0


class Halted(BaseException):
    """No fault of the simulation is a reason to."""


class Cluster:
    def __init__(self, scheduler, plan):
        self.scheduler, self.random, self.plan = scheduler, scheduler.random, plan
        self.network, self.shared, self._processes = Network(scheduler), Drive(), []
        self.observer = self.new_process("observer")
        self.etcd = ModelEtcd(self.network) if plan.uses_etcd else None
        self._settings = {"checkpoint_dir": SHARED, "durability": plan.durability}
        # Every replica that there has been, by name.
        self.by_name = {}
        self.seating = Seating(self, Formation(FIRST_EPOCH, plan.shards, plan.replicas))
        names = [f"coordinator{number}:1" for number in range(2 if plan.uses_etcd else 1)]
        self.coordinators = [Node(self, name, self._coordinator_server(name)) for name in names]

    @property
    def replicas(self):
        return [node for node in self.by_name.values() if not node.is_removed]

    @property
    def nodes(self):
        return self.replicas + self.coordinators

    def new_process(self, name):
        self._processes.append(Process(self.scheduler, name, self.plan.drift))
        return self._processes[-1]

    def new_replica(self, formation, seat):
        replica, shard = divmod(seat, formation.shards)

        def serve(machine):
            counts = {"replica": replica, "replicas": self.seating.replicas_at_start(formation)}
            config = ShardConfig(
                shard, formation.shards, _NOWHERE, FOLDER, epoch=formation.epoch, **counts, **self._settings
            )
            services = ShardServices(config, 1 << 30, None, machine)
            return services, services.all

        node = Node(self, f"shard{shard}-{replica}-{len(self.by_name)}:1", serve)
        node.epoch, node.shard = formation.epoch, shard
        self.by_name[node.name] = node
        return node

    def in_charge(self):
        """Each coordinator that believes it is, with its process."""
        offices = [(node.server, node.process) for node in self.coordinators if node.server is not None]
        return [
            (office.coordinator, process) for office, process in offices if office.coordinator is not None
        ]

    def _coordinator_server(self, name):
        access = EtcdAccess(("etcd:1",), "simulated") if self.etcd else None
        addresses = tuple(ShardAddress(node.name) for node in self.replicas)
        config = CoordinatorConfig(
            _NOWHERE,
            FOLDER,
            addresses,
            replicas=self.plan.replicas,
            min_replicas=self.plan.min_replicas,
            etcd=access,
            address=name,
            **self._settings,
        )

        def serve(machine):
            if shared := access and EtcdCatalog(access):
                shared._etcd = self.etcd.client(machine.clock)
            office = Office(config, shared, machine)
            self.seating.tell(office)
            return office, [Front(office, config.security, machine).service()]

        return serve

    def catalog(self):
        """As it is stored."""
        if self.etcd is None:
            return read_catalog(self.coordinators[0].disk(), FOLDER)
        entry = self.etcd.entries[base64.b64encode(b"/embedps/simulated/catalog").decode()]
        return Catalog.FromString(zlib.decompress(base64.b64decode(entry["value"])[1:]))

    def promote(self, shard, if_all_answer=False, **fields):
        """An operator's request, which may well be refused."""

        def ask(coordinator):
            with contextlib.suppress(embedps.Error, IndexError):
                replicas = coordinator.describe().shards[shard].replicas
                if not if_all_answer or all(each.role != "down" for each in replicas):
                    coordinator.PromoteReplica(PromoteReplicaRequest(shard=shard, **fields), None)

        for coordinator, process in self.in_charge():
            process.spawn(ask, coordinator)

    def start_client(self, name, work):
        process = self.new_process(name)
        address = ",".join(node.name for node in self.coordinators)
        random, opener = Random(self.random.getrandbits(64)), self.network.opener(process)
        runtime = Runtime(process, random, ClientThreads(process), opener)
        connection = Connection(Settings(address, None, None, _TIMEOUT, "grpc", "float32"), runtime=runtime)

        def run():
            connection.open()
            work(embedps.Client(connection), process)

        process.spawn(run)

    def close(self):
        for process in self._processes:
            process.is_alive = False
        for process in self._processes:
            process.unwind()
