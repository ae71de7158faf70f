"""The real coordinator in one thread, on a machine whose every step can fail, with a model of the shards."""

import errno
import itertools
from random import Random

import embedps
from embedps._core.clock import Clock
from embedps._core.spec import TableSpec, spec_to_message
from embedps.init import Uniform
from embedps.optim import SGD
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.control_pb2 import Work
from embedps.v1.shard_pb2 import ShardStatus
from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.manifests import Manifests, parts_folder
from embedps_server.config import CoordinatorConfig, Listener, ShardAddress
from embedps_server.coordinator.catalog import CatalogFile
from embedps_server.coordinator.changes import Changes
from embedps_server.coordinator.ledger import Ledger
from embedps_server.coordinator.operations import Operations
from embedps_server.coordinator.transactions import Transactions
from embedps_server.machine.disk import Disk
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Threads

SHARDS, TIMEOUT = 2, 30.0
_DISK_STEPS = ["create", "write", "allocate", "truncate", "sync", "rename", "remove", "remove_tree", "read"]
_REQUESTS = {
    "create_table": messages.CreateTableRequest,
    "alter_table": messages.AlterTableRequest,
    "drop_table": messages.DropTableRequest,
    "clone_tables": messages.CloneTablesRequest,
    "create_checkpoint": messages.CreateCheckpointRequest,
    "restore_checkpoint": messages.RestoreCheckpointRequest,
    "delete_checkpoint": messages.DeleteCheckpointRequest,
}


class Died(BaseException):
    """The coordinator's process has ended."""


def table_spec(name):
    rules = {
        "optimizer": SGD(1.0),
        "initializer": Uniform(-1, 1),
        "seed": 1,
        "admit_after": 1,
        "trainable": True,
    }
    types = {"key_dtype": "int64", "value_dtype": "float32"}
    sizes = {"value_shape": (2,), "capacity": 100, "index_num": None, "export_history": None}
    return spec_to_message(TableSpec(name=name, **rules, **types, **sizes))


def no_space():
    return OSError(errno.ENOSPC, "No space left on device")


class StillClock(Clock):
    now = 1e9

    def monotonic(self):
        return self.now

    def time(self):
        # Or two checkpoints would be made in the same microsecond.
        self.now += 0.001
        return self.now


class NoThreads(Threads):
    """Whoever waits takes the steps."""

    def start(self, name, steps):
        self.steps = steps

    def wait(self, until, seconds=None):
        while not until():
            next(self.steps)
        return True


class QuickDisk(Disk):
    def sync(self, fd):
        pass


class ModelShard:
    """What control.proto says of a shard."""

    def __init__(self):
        self.applied, self.staged, self.tables = (0, 0), None, []
        self.revisions = []

    def Stage(self, change):
        if change.decided and self.applied == (change.revision, change.id):
            return Work()
        assert change.revision == self.applied[0] + 1
        self.staged = change.id
        return Work(rows=5 * len(change.restore.positions))

    def Commit(self, change):
        if change.revision and self.applied != (change.revision, change.id):
            if self.staged != change.id:
                raise embedps.NotFound("it is not staged")
            self.applied, self.tables = (change.revision, change.id), list(change.tables)
            self.revisions.append(change.revision)
        self.staged = None
        return Work()


class World:
    """It calls `on_step(name)` before and after all that the coordinator does to the disk or a shard."""

    def __init__(self, folder, disk=None):
        self.folder, self.clock, self.random = folder, StillClock(), Random(0)
        self.shards, self.progress, self.sent = [ModelShard() for _ in range(SHARDS)], 0, []
        self.on_step = lambda name: None
        self.disk = disk or QuickDisk()
        for name in _DISK_STEPS:
            setattr(self.disk, name, self._as_step(name, getattr(self.disk, name)))
        self._attempts = itertools.count()
        (folder / "coordinator").mkdir(parents=True, exist_ok=True)
        self.start_coordinator()

    def _as_step(self, name, work):
        def step(*arguments, **named):
            self.on_step(name)
            result = work(*arguments, **named)
            # What opens a file cannot fail afterwards, or nobody would close it.
            if name not in ("create", "read"):
                self.on_step(f"after {name}")
            return result

        return step

    def start_coordinator(self):
        def halt(_reason):
            raise Died

        self.threads = NoThreads()
        machine = Machine(self.clock, self.random, self.disk, self.threads, halt)
        checkpoints, addresses = str(self.folder / "checkpoints"), (ShardAddress(""),) * SHARDS
        config = CoordinatorConfig(Listener("", 0), self.folder / "coordinator", addresses, checkpoints)
        self.transactions = Transactions(
            config, Ledger(config, CatalogFile(config.folder, machine)), self, machine
        )
        self.manifests = Manifests(location_of(checkpoints, config.folder, self.disk))
        self.changes = Changes(self.transactions, self, self.manifests, machine)
        self.operations = Operations(self.transactions, self, machine)

    def statuses(self):
        return [ShardStatus()] * SHARDS

    def call(self, method, request, patience):
        self.sent.append(method)
        works = [self._as_step(method, self._serve)(index, method, request) for index in range(SHARDS)]
        return Work(rows=sum(work.rows for work in works))

    def _serve(self, index, method, request):
        if method != "WriteCheckpoint":
            return getattr(self.shards[index], method)(request)
        part = self.folder / "checkpoints" / parts_folder(request.files) / f"shard-{index}"
        part.parent.mkdir(parents=True, exist_ok=True)
        part.write_text("rows")
        return Work(rows=5)

    def request(self, method, **fields):
        cluster = self.transactions.catalog.latest.cluster
        attempt = messages.Attempt(id=f"{next(self._attempts):064}", timeout=TIMEOUT, cluster=cluster)
        return method, _REQUESTS[method](attempt=attempt, **fields)

    def send(self, method, request):
        return self.operations.advance(getattr(self.changes, method), request)

    def change(self, method, **fields):
        return self.send(*self.request(method, **fields))

    def idle(self, seconds=0.0):
        self.clock.now += seconds
        assert next(self.threads.steps) is not None

    def state(self):
        """What clients can see: the tables, and each checkpoint's metadata and number of parts."""
        latest = self.transactions.catalog.latest
        checkpoints = {}
        for each in self.manifests.all():
            parts = self.folder / "checkpoints" / each.info.name / f"parts-{each.version:016x}"
            checkpoints[each.info.name] = each.info.metadata, len(list(parts.iterdir()))
        return latest.revision, [info.SerializeToString() for info in latest.tables], checkpoints

    def check_shards_follow(self):
        latest = self.transactions.catalog.latest
        for shard in self.shards:
            assert (shard.tables, shard.staged) == (list(latest.tables), None)
            assert shard.revisions == list(range(1, latest.revision + 1))
