"""Connecting, and everything that concerns more than one table."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Self

from embedps._api.checkpoint import (
    Checkpoint,
    RestoreResult,
    checkpoint_from,
    metadata_text,
    restore,
    table_name,
    table_names,
)
from embedps._api.features import Feature, Features, check_features
from embedps._api.local_features import LocalFeatures
from embedps._api.scaling import ScaleResult, cancel_scaling, scale
from embedps._api.schedule import CheckpointSchedule, schedule_from, schedule_request
from embedps._api.status import ClusterStatus, cluster_status
from embedps._api.table import Table
from embedps._api.verification import ShardDigest, verify
from embedps._calls.failures import repeatable
from embedps._core.checks import checked_name, flag, real_number
from embedps._core.errors import InvalidArgument, NotFound
from embedps._core.spec import TableSpec, check_taken, default_seed, spec_to_message
from embedps._export.rows import Rows
from embedps._transport.connection import Connection
from embedps._transport.settings import Settings
from embedps._transport.topology import GET_CLUSTER
from embedps._wire.precision import ROW_DTYPES
from embedps.init import Initializer, Uniform
from embedps.optim import SGD, Optimizer
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.table_pb2 import TableInfo

_DEFAULT_ADDRESS = "127.0.0.1:7780"
_TRANSPORTS = ("auto", "socket", "grpc")
# gRPC's deadlines overflow long before a float does.
_LONGEST_TIMEOUT = 1e8


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    timeout: float = 60.0,
    transport: str = "auto",
    wire_dtype: str = "float32",
    read_only: bool = False,
) -> "Client":
    """Connect to the cluster whose coordinator is at `address`, a `host:port`, or at any of `"a:1,b:2"`.

    The first three default to EMBEDPS_ADDRESS (or 127.0.0.1:7780), EMBEDPS_TOKEN and EMBEDPS_CA_FILE; a CA
    file turns TLS on. `timeout` bounds a call with all its retries; for exports, checkpoints and scaling,
    the time without progress. With `transport="auto"`, rows take the fastest way to each shard: shared
    memory, a plain "socket", or "grpc". `wire_dtype` "bfloat16" or "float16" rounds embeddings and gradients
    in transit. With `read_only`, lookups never train, and every change raises `PermissionDenied`.
    """
    address = address or os.environ.get("EMBEDPS_ADDRESS") or _DEFAULT_ADDRESS
    places = [place.strip(" ") for place in address.split(",")] if isinstance(address, str) else [""]
    for place in places:
        form = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", place)
        if not form or not 0 < int(form[1]) < 65536:
            raise InvalidArgument(
                f"address: expected host:port, or several with commas, got {address!r:.200}"
            )
    for name, value, allowed in (
        ("transport", transport, _TRANSPORTS),
        ("wire_dtype", wire_dtype, (*ROW_DTYPES,)),
    ):
        if value not in allowed:
            raise InvalidArgument(f"{name}: expected one of {allowed}, got {value!r:.80}")
    ca_file = ca_file or os.environ.get("EMBEDPS_CA_FILE")
    if ca_file and transport == "socket":
        raise InvalidArgument('transport: a socket is not encrypted, so with TLS expected "auto" or "grpc"')
    settings = Settings(
        ",".join(places),
        os.environ.get("EMBEDPS_TOKEN") if token is None else token,
        os.path.abspath(ca_file) if ca_file else None,
        min(real_number(timeout, "timeout", 0.001), _LONGEST_TIMEOUT),
        transport,
        wire_dtype,
        flag(read_only, "read_only"),
    )
    connection = Connection(settings)
    try:
        connection.open()
    except BaseException:
        connection.close()
        raise
    return Client(connection)


class Client:
    """A connection from `connect`. Thread-safe. It pickles as its settings, token included."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def address(self) -> str:
        return self._connection.settings.address

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for async calls, then let go of the connections and the shared memory."""
        self._connection.close()

    def _handle(self, info: TableInfo) -> Table:
        return Table(self._connection, self._connection.tables.learn(info))

    def create_table(
        self,
        name: str,
        dim: int | tuple[int, ...],
        capacity: int | None = None,
        *,
        optimizer: Optimizer = SGD(0.01),  # noqa: B008
        initializer: Initializer | str = Uniform(-0.05, 0.05),  # noqa: B008
        seed: int | None = None,
        index_num: int | None = None,
        key_dtype: Any = "int64",
        value_dtype: Any = "float32",
        admit_after: int = 1,
        trainable: bool = True,
        export_history: int | None = None,
        eviction: str = "lru",
        ttl: float | timedelta | None = None,
    ) -> Table:
        """Create a table, or return the one with this very spec, so that every rank may call it.

        `dim` is a width or a row shape. `capacity` rows are shared out evenly among the shards. With
        `index_num`, ids lie in `[0, index_num)`, are split by `shard_index`, and all fit unless there is a
        capacity. An id gets its row in the `admit_after`th training lookup that has it. `seed` defaults to
        a hash of the name, and `export_history`, the erasures kept for deltas, to the capacity.

        A full shard evicts the least recently used row, or with "lfu" the least often used. A row goes once
        it has had no training lookup or put for `ttl` seconds. With a `value_dtype` of "bfloat16" or
        "float16", the shards keep values in 16 bits, and callers still see float32.
        """
        spec = TableSpec(
            name=name,
            value_shape=dim,  # type: ignore[arg-type]
            capacity=capacity,
            optimizer=optimizer,
            initializer=initializer,  # type: ignore[arg-type]
            seed=default_seed(name) if seed is None else seed,
            index_num=index_num,
            key_dtype=key_dtype,
            value_dtype=value_dtype,
            admit_after=admit_after,
            trainable=trainable,
            export_history=export_history,
            eviction=eviction,
            ttl=ttl,  # type: ignore[arg-type]
        )
        request = messages.CreateTableRequest(spec=spec_to_message(spec))

        def finish(done: messages.Operation) -> Table:
            newer = {"eviction": spec.eviction, "ttl": spec.ttl, "value_dtype": spec.value_dtype}
            check_taken(done.tables[0].spec, newer)
            return self._handle(done.tables[0])

        return self._connection.change("CreateTable", request, finish)

    def table(self, name: str) -> Table:
        """A handle on a table that exists. Raises `NotFound` otherwise."""
        request = messages.GetTableRequest(name=table_name(name), cluster=self._connection.cluster or 0)
        return self._connection.ask("GetTable", request, finish=self._handle)

    def tables(self) -> list[Table]:
        """All tables, in order of name."""
        request = messages.ListTablesRequest(cluster=self._connection.cluster or 0)
        return self._connection.ask(
            "ListTables", request, finish=lambda reply: list(map(self._handle, reply.tables))
        )

    def drop_table(self, name: str) -> None:
        """Remove a table with its rows. Its handles then raise `NotFound`."""
        request = messages.DropTableRequest(name=checked_name(name, "table"))
        self._connection.change("DropTable", request, lambda _: None)

    def features(self, features: Mapping[str, Feature]) -> Any:
        """A group of features, by name, that are looked up and trained together.

        That is `Features`, or `LocalFeatures` if they have `Rows` in place of tables.
        """
        check_features(features)
        if any(isinstance(feature.table, Rows) for feature in features.values()):
            return LocalFeatures(features)
        return repeatable(partial(self._features, dict(features)))

    def _features(self, features: Mapping[str, Feature]) -> Features:
        named, tables = {}, {}
        for name, feature in features.items():
            named[name] = dataclasses.replace(feature, table=(key := table_name(feature.table)))
            if key not in tables:
                tables[key] = self.table(key)
            if isinstance(feature.table, Table) and feature.table != tables[key]:
                raise NotFound(f"feature {name!r}: its table {key!r} was dropped, or is in another cluster")
        return Features(self._connection, named, tables)

    def status(self) -> ClusterStatus:
        """The coordinator and every shard. It answers within seconds even if some are down."""
        return cluster_status(self._connection)

    def verify(self) -> list[ShardDigest]:
        """Compare each shard's replicas at one position in its log, while training goes on.

        Raises `DataLoss` naming a replica that differs, and `Unavailable` if one stays out of step.
        """
        return verify(self._connection)

    def scale(self, shards: int | None = None, replicas: int | None = None) -> ScaleResult:
        """Change the number of shards, of each shard's replicas, or both, while calls go on.

        New shards drop the rows for which their share of a table's `capacity` has no room, and the result
        counts those. It returns when all is done. Ctrl-C ends only the wait: see `cancel_scaling`.
        """
        return scale(self._connection, shards, replicas)

    def cancel_scaling(self) -> None:
        """Give up the scaling that is under way, whose `scale` then raises. `NotFound` if there is none."""
        cancel_scaling(self._connection)

    def checkpoint(
        self,
        name: str,
        tables: Iterable[str | Table] | None = None,
        metadata: dict[str, Any] | None = None,
        overwrite: bool = False,
    ) -> Checkpoint:
        """Save tables, all by default, in the cluster's checkpoint folder. `metadata` is kept as JSON."""
        request = messages.CreateCheckpointRequest(
            name=checked_name(name, "checkpoint"),
            tables=table_names(tables),
            metadata=metadata_text(metadata),
            overwrite=flag(overwrite, "overwrite"),
        )
        return self._connection.change(
            "CreateCheckpoint", request, lambda done: checkpoint_from(done.checkpoint)
        )

    def restore(
        self, name: str, tables: Iterable[str | Table] | None = None, *, as_name: str | None = None
    ) -> RestoreResult:
        """Verify a checkpoint, then replace or create its tables, on any number of shards. Handles follow.

        A table gets the checkpoint's spec too, with a warning if that is another. With `as_name`, the one
        table in `tables` is created under that name, which must be free, and the original stays as it is.
        """
        return restore(self._connection, self.tables, name, table_names(tables), as_name)

    def checkpoints(self) -> list[Checkpoint]:
        """Those in the cluster's checkpoint folder, oldest first."""
        request = messages.ListCheckpointsRequest()
        return self._connection.ask(
            "ListCheckpoints", request, finish=lambda reply: list(map(checkpoint_from, reply.checkpoints))
        )

    def delete_checkpoint(self, name: str) -> None:
        """Remove it from the cluster's checkpoint folder. The tables stay as they are."""
        request = messages.DeleteCheckpointRequest(name=checked_name(name, "checkpoint"))
        self._connection.change("DeleteCheckpoint", request, lambda _: None)

    def schedule_checkpoints(self, every: float | timedelta | None = None, keep: int | None = None) -> None:
        """Have the cluster save all tables `every` so many seconds, and `keep` the latest, at first 24.

        What is not given stays as it is. Only checkpoints that the schedule wrote are ever deleted.
        """
        self._connection.change("ScheduleCheckpoints", schedule_request(every, keep), lambda _: None)

    def unschedule_checkpoints(self) -> None:
        """Turn the schedule off. Its checkpoints stay."""
        request = messages.ScheduleCheckpointsRequest(every=0)
        self._connection.change("ScheduleCheckpoints", request, lambda _: None)

    def checkpoint_schedule(self) -> CheckpointSchedule | None:
        """What `schedule_checkpoints` set, and how its last try went. None while it is off."""
        return self._connection.ask("GetCluster", GET_CLUSTER, finish=schedule_from)
