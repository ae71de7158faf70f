"""Real shards and the coordinator's real logic, joined by function calls: no gRPC, no processes."""

import dataclasses

import numpy as np

from embedps._core.spec import TableSpec, default_seed, spec_to_message
from embedps._wire.records import layouts_for
from embedps.init import Uniform
from embedps.optim import Adam
from embedps.v1 import coordinator_pb2, shard_pb2
from embedps.v1.control_pb2 import Work
from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.config import CoordinatorConfig, Listener, ShardAddress, ShardConfig
from embedps_server.coordinator.catalog import CatalogFile
from embedps_server.coordinator.changes import Changes
from embedps_server.coordinator.edit import by_name
from embedps_server.coordinator.ledger import Ledger
from embedps_server.coordinator.transactions import Transactions
from embedps_server.rpc.hosting import unanswered_on_failure
from embedps_server.shard.shard import Shard
from embedps_server.store.image import header_of
from tests.support.stepped import stepped_machine

SHARDS, DIM = 2, 3
# Shard `s` owns the ids from 100 * s to 100 * s + 99.
IDS_PER_SHARD = 100
_NOWHERE = Listener("", 0)
_SHARD_METHODS = {"Stage": "stage", "Commit": "commit", "WriteCheckpoint": "write_checkpoint"}
_REQUESTS = {
    "create_table": coordinator_pb2.CreateTableRequest,
    "alter_table": coordinator_pb2.AlterTableRequest,
    "drop_table": coordinator_pb2.DropTableRequest,
    "clone_tables": coordinator_pb2.CloneTablesRequest,
    "create_checkpoint": coordinator_pb2.CreateCheckpointRequest,
    "restore_checkpoint": coordinator_pb2.RestoreCheckpointRequest,
    "delete_checkpoint": coordinator_pb2.DeleteCheckpointRequest,
}


def small_spec(name, **changes):
    spec = TableSpec(
        name=name,
        value_shape=(DIM,),
        capacity=8 * SHARDS,
        optimizer=Adam(0.1),
        initializer=Uniform(-1, 1),
        seed=default_seed(name),
        index_num=IDS_PER_SHARD * SHARDS,
        key_dtype="int64",
        value_dtype="float32",
        admit_after=1,
        trainable=True,
        export_history=None,
    )
    return spec_to_message(dataclasses.replace(spec, **changes))


class DirectCluster:
    """It stands in for the coordinator's `Shards` too. Closing takes no snapshot, like a kill."""

    progress = 0

    def __init__(self, folder, durability="journal", sessions=None, disk=None, shards=SHARDS, budget=1 << 30):
        self.folder, self.sessions = folder, dict(sessions or {})
        self.machine = machine = stepped_machine(disk)
        self.threads, self._budget = machine.threads, budget
        shared = {"checkpoint_dir": str(folder / "checkpoints"), "durability": durability}
        config = CoordinatorConfig(_NOWHERE, folder / "coordinator", (ShardAddress(""),) * shards, **shared)
        machine.disk.make_folder(config.folder)
        self.transactions = Transactions(
            config, Ledger(config, CatalogFile(config.folder, machine)), self, machine
        )
        self.manifests = Manifests(location_of(config.checkpoint_dir, config.folder, machine.disk))
        self._changes = Changes(self.transactions, self, self.manifests, machine)
        self._configs = [
            ShardConfig(index, shards, _NOWHERE, folder / f"shard-{index}", **shared)
            for index in range(shards)
        ]
        self.shards = [Shard(config, budget, machine) for config in self._configs]
        # Every (method, request) that the coordinator sent.
        self.sent = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self, snapshot=False):
        while self.shards:
            self.shards.pop().close(snapshot)

    def restart_shard(self, index):
        self.shards[index].close(snapshot=False)
        self.start_shard(index)

    def start_shard(self, index):
        self.shards[index] = Shard(self._configs[index], self._budget, self.machine)

    def begin_snapshot(self, shard=0):
        """`threads.step` and `threads.settle` take it further."""
        self.shards[shard].storage.snapshots.request()
        self.threads.step()

    def statuses(self):
        return [shard.status() for shard in self.shards]

    def call(self, method, request, patience):
        self.sent.append((method, type(request).FromString(request.SerializeToString())))
        works = [getattr(shard.control, _SHARD_METHODS[method])(request) for shard in self.shards]
        return Work(rows=sum(work.rows for work in works), dropped=sum(work.dropped for work in works))

    def change(self, attempt_id, method, **fields):
        request = _REQUESTS[method](attempt=coordinator_pb2.Attempt(id=attempt_id), **fields)
        if self.transactions.finished(request.attempt) is None:
            getattr(self._changes, method)(request)
        else:
            self.transactions.commit_on_shards(0)

    def register(self, shard):
        self.sessions[shard] = self.shards[shard].register(self.transactions.catalog.latest.cluster).session

    def serve(self, sequence, kind, shard, table, ids=(), rows=None):
        """One call for rows, with `ids` counted from the shard's first. Returns the reply's columns."""
        request, columns = kind.request_type(), {}
        if kind.method != "Clear":
            columns = {"ids:lengths": [len(ids)], "ids:values": np.add(ids, IDS_PER_SHARD * shard)}
        if kind.method == "Lookup":
            request.training.append(len(ids))
            columns |= {"reinit:lengths": [0], "reinit:values": []}
        elif rows is not None:
            columns["gradients" if kind.method == "Push" else "values"] = np.ravel(rows)
        replied, _ = self.send(sequence, kind, shard, [table], request, columns)
        return [column.tolist() for column in replied.values()]

    def send(self, sequence, kind, shard, tables, request, columns):
        """Fills in `request.call`. Returns the reply's columns by name, and its message."""
        latest, call = self.transactions.catalog.latest, request.call
        infos = [by_name(latest.tables, table) for table in tables]
        call.Clear()
        call.cluster, call.epoch, call.shard = latest.cluster, 1, shard
        call.tables.extend(info.incarnation for info in infos)
        call.revisions.extend(info.revision for info in infos)
        call.ticket.session, call.ticket.sequence = self.sessions[shard], sequence
        sizes = {name: len(column) for name, column in columns.items()}
        plan = getattr(
            layouts_for([tuple(info.spec.value_shape) for info in infos]), kind.method.lower()
        ).request.plan(sizes)
        data, replied = np.empty(plan.size, np.uint8), {}
        request.MergeFromString(plan.description)
        for name, target in plan.place(data).items():
            target[:] = columns[name]

        def allocate(layout, sizes):
            its_plan = layout.plan(sizes)
            replied.update(its_plan.place(np.empty(its_plan.size, np.uint8)))
            return replied

        reply = shard_pb2.Reply()
        self.shards[shard].serve(kind, request, data, reply, allocate)
        with unanswered_on_failure("the call was served"):
            self.shards[shard].finish()
        return replied, reply

    def tables(self):
        """Everything about each table in the catalog, from the shards' memory. Raises if it is lost."""
        return {
            info.spec.name: [
                _picture(shard.guarded.require().table(info.incarnation)) for shard in self.shards
            ]
            for info in self.transactions.catalog.latest.tables
        }


def _picture(table):
    slots = table.directory.order()
    entries, erasures = table.directory.entries[slots], table.erasures
    arrays = [entries["id"], entries["born"], entries["changed"], table.values[slots], table.state[slots]]
    arrays += [*table.waiting.contents(), erasures.read(erasures.oldest, erasures.total)]
    directory = table.directory
    arrays += [
        read(slots)
        for read in (directory.policy.score_reader(), directory.ages and directory.ages.reader())
        if read
    ]
    return header_of(table), [array.tolist() for array in arrays]
