"""Real shards and the coordinator's real logic, joined by function calls: no gRPC, no processes."""

import numpy as np

from embedps._spec import TableSpec, default_seed, spec_to_message
from embedps._wire.records import layouts_for
from embedps.init import Uniform
from embedps.optim import Adam
from embedps.v1 import coordinator_pb2, shard_pb2
from embedps.v1.control_pb2 import Work
from embedps_server.durability.locations import location_of
from embedps_server.durability.manifests import Manifests
from embedps_server.durability.shard import Shard
from embedps_server.service.changes import Changes
from embedps_server.service.config import CoordinatorConfig, Listener, ShardAddress, ShardConfig
from embedps_server.service.transactions import Transactions, by_name
from embedps_server.store.image import header_of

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


def small_spec(name, admit_after=1):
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
        admit_after=admit_after,
        trainable=True,
        export_history=None,
    )
    return spec_to_message(spec)


class DirectCluster:
    """It stands in for the coordinator's `ShardGroup` too. Closing takes no snapshot, like a kill."""

    def __init__(self, folder, durability="journal", sessions=None):
        self.folder, self.sessions = folder, dict(sessions or {})
        shared = {"checkpoint_dir": str(folder / "checkpoints"), "durability": durability}
        config = CoordinatorConfig(_NOWHERE, folder / "coordinator", (ShardAddress(""),) * SHARDS, **shared)
        config.folder.mkdir(parents=True, exist_ok=True)
        self.transactions = Transactions(config, self)
        self.manifests = Manifests(location_of(config.checkpoint_dir, config.folder))
        self._changes = Changes(self.transactions, self, self.manifests)
        self.shards = [
            Shard(ShardConfig(index, SHARDS, _NOWHERE, folder / f"shard-{index}", **shared), 1 << 30)
            for index in range(SHARDS)
        ]
        # Every (method, request) that the coordinator sent.
        self.sent = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for shard in self.shards:
            shard.close(snapshot=False)

    def statuses(self):
        return [shard_pb2.ShardStatus(cluster=shard.state and shard.state.cluster) for shard in self.shards]

    def call(self, method, request, patience):
        self.sent.append((method, type(request).FromString(request.SerializeToString())))
        works = [getattr(shard, _SHARD_METHODS[method])(request) for shard in self.shards]
        return Work(rows=sum(work.rows for work in works), dropped=sum(work.dropped for work in works))

    def change(self, attempt_id, method, **fields):
        request = _REQUESTS[method](attempt=coordinator_pb2.Attempt(id=attempt_id), **fields)
        if self.transactions.finished(request.attempt) is None:
            getattr(self._changes, method)(request)
        self.transactions.settle(0)

    def register(self, shard):
        self.sessions[shard] = self.shards[shard].register(self.transactions.catalog.latest.cluster).session

    def serve(self, sequence, kind, shard, table, ids=(), rows=None):
        """One call for rows, with `ids` counted from the shard's first. Returns the reply's columns."""
        latest, request = self.transactions.catalog.latest, kind.request_type()
        info, call = by_name(latest.tables, table), request.call
        call.cluster, call.epoch, call.shard = latest.cluster, 1, shard
        call.tables.append(info.incarnation)
        call.revisions.append(info.revision)
        call.ticket.session, call.ticket.sequence = self.sessions[shard], sequence
        columns = [] if kind.method == "Clear" else [[len(ids)], np.add(ids, IDS_PER_SHARD * shard)]
        if kind.method == "Lookup":
            request.training.append(len(ids))
            columns += [[0], []]
        elif rows is not None:
            columns.append(np.ravel(rows))
        plan = getattr(layouts_for([(DIM,)]), kind.method.lower()).request.plan(list(map(len, columns)))
        data, replied = np.empty(plan.size, np.uint8), []
        for target, column in zip(plan.place(data, call), columns, strict=True):
            target[:] = column

        def allocate(layout, sizes):
            its_plan = layout.plan(sizes)
            replied.extend(its_plan.place(np.empty(its_plan.size, np.uint8), reply))
            return replied

        reply = shard_pb2.Reply()
        self.shards[shard].serve(kind, request, data, reply, allocate)
        self.shards[shard].finish()
        return [column.tolist() for column in replied]

    def tables(self):
        """Everything about each table in the catalog, from the shards' memory. Raises if it is lost."""
        return {
            info.spec.name: [_picture(shard._held().table(info.incarnation)) for shard in self.shards]
            for info in self.transactions.catalog.latest.tables
        }


def _picture(table):
    slots = table.directory.order()
    entries, erasures = table.directory.entries[slots], table.erasures
    arrays = [entries["id"], entries["born"], entries["changed"], table.values[slots], table.state[slots]]
    arrays += [*table.waiting.contents(), erasures.read(erasures.oldest, erasures.total)]
    return header_of(table), [array.tolist() for array in arrays]
