"""Connecting, and everything that concerns more than one table."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

from embedps._checkpoint import (
    Checkpoint,
    RestoreResult,
    checkpoint_from,
    metadata_text,
    table_name,
    table_names,
)
from embedps._checks import checked_name, flag, real_number
from embedps._errors import InvalidArgument, NotFound
from embedps._features import Feature, Features
from embedps._spec import TableSpec, default_seed, spec_to_message
from embedps._status import ClusterStatus, cluster_status
from embedps._table import Table
from embedps._transport.connection import Connection, Settings
from embedps._wire.precision import ROW_DTYPES
from embedps.init import Initializer, Uniform
from embedps.optim import SGD, Optimizer
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.table_pb2 import TableInfo

_DEFAULT_ADDRESS = "127.0.0.1:7780"
_TRANSPORTS = ("auto", "grpc")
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
) -> "Client":
    """Connect to the cluster whose coordinator is at `address`, a `host:port`.

    The first three default to EMBEDPS_ADDRESS (or 127.0.0.1:7780), EMBEDPS_TOKEN and EMBEDPS_CA_FILE; a CA
    file turns TLS on. `timeout` bounds a call with all its retries; for exports and checkpoints, the time
    without progress. With `transport="auto"`, rows pass through shared memory to shards on this host;
    "grpc" keeps them in messages. `wire_dtype` "bfloat16" or "float16" rounds embeddings and gradients in
    transit.
    """
    address = address or os.environ.get("EMBEDPS_ADDRESS") or _DEFAULT_ADDRESS
    form = isinstance(address, str) and re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address)
    if not form or not 0 < int(form[1]) < 65536:
        raise InvalidArgument(f"address: expected host:port, got {address!r:.200}")
    for name, value, allowed in (
        ("transport", transport, _TRANSPORTS),
        ("wire_dtype", wire_dtype, (*ROW_DTYPES,)),
    ):
        if value not in allowed:
            raise InvalidArgument(f"{name}: expected one of {allowed}, got {value!r:.80}")
    ca_file = ca_file or os.environ.get("EMBEDPS_CA_FILE")
    settings = Settings(
        address,
        os.environ.get("EMBEDPS_TOKEN") if token is None else token,
        os.path.abspath(ca_file) if ca_file else None,
        min(real_number(timeout, "timeout", 0.001), _LONGEST_TIMEOUT),
        transport,
        wire_dtype,
    )
    connection = Connection(settings)
    try:
        _ = connection.links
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
        """Wait for async calls, then let go of the channels and the shared memory."""
        self._connection.close()

    def _handle(self, info: TableInfo) -> Table:
        return Table(self._connection, self._connection.learn(info))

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
    ) -> Table:
        """Create a table, or return the one with this very spec, so that every rank may call it.

        `dim` is a width or a row shape. `capacity` rows are shared out evenly among the shards. With
        `index_num`, ids lie in `[0, index_num)`, are split by `shard_index`, and all fit unless there is a
        capacity. An id gets its row in the `admit_after`th training lookup that has it. `seed` defaults to
        a hash of the name, and `export_history`, the erasures kept for deltas, to the capacity.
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
        )
        request = messages.CreateTableRequest(spec=spec_to_message(spec))
        return self._connection.change("CreateTable", request, lambda done: self._handle(done.tables[0]))

    def table(self, name: str) -> Table:
        return self._handle(self._connection.ask("GetTable", messages.GetTableRequest(name=table_name(name))))

    def tables(self) -> list[Table]:
        """All tables, in order of name."""
        return list(
            map(self._handle, self._connection.ask("ListTables", messages.ListTablesRequest()).tables)
        )

    def drop_table(self, name: str) -> None:
        """Remove a table with its rows. Its handles then raise `NotFound`."""
        request = messages.DropTableRequest(name=checked_name(name, "table"))
        self._connection.change("DropTable", request, lambda _: None)

    def features(self, features: Mapping[str, Feature]) -> Features:
        """A group of features, by name, that are looked up and trained together."""
        if not isinstance(features, Mapping) or not features:
            raise InvalidArgument("features: expected a dict with at least one Feature")
        named, tables = {}, {}
        for name, feature in features.items():
            if not isinstance(name, str) or not isinstance(feature, Feature):
                raise InvalidArgument(
                    f"features: expected names with a Feature each, got {name!r}: {feature!r:.80}"
                )
            named[name] = dataclasses.replace(feature, table=(key := table_name(feature.table)))
            if key not in tables:
                tables[key] = self.table(key)
            if isinstance(feature.table, Table) and feature.table != tables[key]:
                raise NotFound(f"feature {name!r}: its table {key!r} was dropped, or is in another cluster")
        return Features(self._connection, named, tables)

    def status(self) -> ClusterStatus:
        """The coordinator and every shard. It answers within seconds even if some are down."""
        return cluster_status(self._connection)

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

    def restore(self, name: str, tables: Iterable[str | Table] | None = None) -> RestoreResult:
        """Verify a checkpoint, then replace or create its tables, on any number of shards. Handles follow."""

        def finish(done: messages.Operation) -> RestoreResult:
            names = [self._connection.learn(info).spec.name for info in done.tables]
            return RestoreResult(names, done.rows, done.dropped, checkpoint_from(done.checkpoint).metadata)

        request = messages.RestoreCheckpointRequest(
            name=checked_name(name, "checkpoint"), tables=table_names(tables)
        )
        return self._connection.change("RestoreCheckpoint", request, finish)

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        reply = self._connection.ask("ListCheckpoints", messages.ListCheckpointsRequest())
        return list(map(checkpoint_from, reply.checkpoints))

    def delete_checkpoint(self, name: str) -> None:
        request = messages.DeleteCheckpointRequest(name=checked_name(name, "checkpoint"))
        self._connection.change("DeleteCheckpoint", request, lambda _: None)
