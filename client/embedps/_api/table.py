"""A handle on one table."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from embedps import schema
from embedps._api.lookup import Lookup
from embedps._calls import mapping
from embedps._calls.failures import followed_by, repeatable
from embedps._calls.fetch import FeatureQuery, fetch
from embedps._calls.gradient import SparseGradient
from embedps._calls.hottest import hottest
from embedps._calls.inputs import as_keys, as_rows, read_ids
from embedps._calls.push import PushResult, check_origin, push_backward, push_sparse
from embedps._calls.rerouting import routed
from embedps._calls.specs import refuse_unless_outdated
from embedps._calls.stats import TableStats, table_stats
from embedps._calls.table_set import Origin, table_set
from embedps._core.checks import checked_name, flag, real_number, whole_number
from embedps._core.errors import InvalidArgument, NotFound
from embedps._core.jit import Floats, Ints, Mask
from embedps._core.limits import MAX_HOTTEST
from embedps._core.packed_rows import checked_dtype
from embedps._core.spec import TableSpec, check_taken, checked_initializer, rule_fields
from embedps._export import export, imports
from embedps._export.follower import Follower
from embedps._export.rows import Rows
from embedps._export.update import update
from embedps._transport.connection import Connection
from embedps._transport.table_versions import TableVersion
from embedps._wire.records import layouts_for
from embedps.init import Initializer
from embedps.optim import Optimizer
from embedps.v1 import coordinator_pb2


class Table:
    """Rows by id. Get one from `client.create_table` or `client.table`; it is thread-safe and pickles."""

    def __init__(self, connection: Connection, version: TableVersion) -> None:
        self._connection, self._key = connection, version.incarnation
        connection.tables.setdefault(self._key, version)
        self._last_cursor: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._connection, self._connection.tables[self._key])

    def __repr__(self) -> str:
        return f"Table({self.name!r}, dim={self.spec.dim}, capacity={self.spec.capacity})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._origin == other._origin

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _origin(self) -> Origin:
        return Origin(self._connection.cluster or 0, self._key, self.name)

    @property
    def spec(self) -> TableSpec:
        """As of this client's last call on the table."""
        return self._connection.tables[self._key].spec

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def key_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.spec.key_dtype)

    @property
    def value_dtype(self) -> np.dtype[Any]:
        """Of the rows that calls take and give. `spec.value_dtype` says how the shards keep them."""
        return np.dtype(np.float32)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.spec.value_shape

    @property
    def default_value(self) -> Initializer:
        """What a new row is filled by."""
        return self.spec.initializer

    @property
    def requires_grad(self) -> bool:
        return self.spec.trainable

    @property
    def schemas(self) -> schema.Struct:
        """The records on the wire, as `schemas.lookup.request`, `schemas["push:reply"]` and so on."""
        layouts = layouts_for([self.value_shape], self._connection.settings.wire_dtype)
        calls = {"lookup": layouts.lookup, "push": layouts.push, "export": layouts.export}
        return schema.Struct(
            *[
                (
                    name,
                    schema.Struct(
                        ("request", call.request.record.clone()), ("reply", call.reply.record.clone())
                    ),
                )
                for name, call in calls.items()
            ]
        )

    def _query(self, ids: Any, pooling: str | None) -> FeatureQuery:
        try:
            return FeatureQuery(self._key, read_ids(ids, "ids", pooling))
        except InvalidArgument as error:
            raise InvalidArgument(f"lookup in table {self.name!r}: {error}") from None

    def lookup(self, ids: Any, *, pooling: str | None = None, train: bool = True) -> Lookup:
        """Rows for integers of any shape, or for a list record. Training admits new ids.

        `pooling` is "sum", "mean", "sqrtn" or "max", over each innermost list or an array's last axis.
        With `train=False` nothing changes, and an absent id reads as zeros.
        """
        return fetch(self._connection, [self._query(ids, pooling)], flag(train, "train"), Lookup)

    def lookup_async(self, ids: Any, *, pooling: str | None = None, train: bool = True) -> Future[Lookup]:
        """`lookup` in the background. `ids` may be reused at once."""
        queries = [FeatureQuery(self._key, self._query(ids, pooling).input.detached())]
        return self._connection.in_background(fetch, self._connection, queries, flag(train, "train"), Lookup)

    def push_gradient(self, lookup_or_ids: Any, grads: Any = None, *, lr: float | None = None) -> PushResult:
        """Apply gradients, summed by id: for a `Lookup`, for raw ids, or a `SparseGradient` alone.

        `grads` is shaped like the embeddings. `lr` overrides the table's for this push.
        """
        if isinstance(lookup_or_ids, Lookup):
            check_origin(self._connection, self._key, lookup_or_ids._fetched.tables.origins[0])
            return push_backward(self._connection, lookup_or_ids._backward(grads), self._rates(lr))
        return push_sparse(self._connection, {self._key: self._sparse(lookup_or_ids, grads)}, self._rates(lr))

    def push_gradient_async(
        self, lookup_or_ids: Any, grads: Any = None, *, lr: float | None = None
    ) -> Future[PushResult]:
        """`push_gradient` in the background. The arrays may be reused at once."""
        gradient = self._sparse(lookup_or_ids, grads)
        gradients = {self._key: copy.deepcopy(gradient) if gradient is lookup_or_ids else gradient}
        return self._connection.in_background(push_sparse, self._connection, gradients, self._rates(lr))

    def _rates(self, lr: float | None) -> dict[int, float]:
        return {} if lr is None else {self._key: real_number(lr, f"push to table {self.name!r}: lr", 0)}

    def _sparse(self, source: Any, grads: Any) -> SparseGradient:
        what = f"push to table {self.name!r}"
        if isinstance(source, SparseGradient) != (grads is None):
            raise InvalidArgument(f"{what}: expected a SparseGradient alone, or a lookup or ids with grads")
        if isinstance(source, SparseGradient):
            return source
        if isinstance(source, Lookup):
            backward = source._backward(grads)
            backward.check_inputs()
            return backward.sparse()[0]
        given, tables = read_ids(source, f"{what}: ids"), table_set(self._connection, [self._key])
        try:
            rows = as_rows(grads, given.shape + self.value_shape, f"{what}: grads")
            if given.scores is not None:
                rows = rows.reshape(len(rows), self.spec._width) * given.scores[:, None]
            return SparseGradient._of(None, [routed(self._connection, self._key, given.ids, rows)])
        except InvalidArgument as refusal:
            return refuse_unless_outdated(
                self._connection, tables, refusal, lambda deadline=None: self._sparse(source, grads)
            )

    def get(self, ids: Any, insert: bool = True) -> Floats:
        """The embeddings of a lookup; `insert=False` is `train=False`."""
        queries = [self._query(ids, None)]
        return fetch(self._connection, queries, flag(insert, "insert"), lambda found: found.embeddings[0])

    def _ids(self, ids: Any) -> Ints:
        return as_keys(ids, f"table {self.name!r}: ids")

    def put(self, ids: Any, values: Any) -> Ints:
        """Write rows, or one number to them all, and reset their optimizer state. Returns evicted ids."""
        return mapping.put(self._connection, self._key, self._ids(ids), values)

    def erase(self, ids: Any) -> int:
        """Remove rows, and return how many there were."""
        return mapping.erase(self._connection, self._key, self._ids(ids))

    def contains(self, ids: Any) -> Mask:
        """Whether each id has a row, in the shape of `ids`."""
        return mapping.contains(self._connection, self._key, self._ids(ids))

    def clear(self) -> None:
        """Remove every row. Cursors expire. Rows written before it, or its retry, returns may go too."""
        followed_by(
            partial(mapping.clear, self._connection, self._key),
            lambda _: imports.note_import(self._connection, self._key, ""),
        )

    __getitem__ = get
    __setitem__ = put
    __delitem__ = erase
    # Python would otherwise iterate by looking up 0, 1, 2... for ever.
    __iter__ = None

    def __contains__(self, id_: int) -> bool:
        return followed_by(partial(self.contains, id_), bool)

    def __len__(self) -> int:
        return followed_by(self.stats, lambda stats: stats.rows)

    def __bool__(self) -> bool:
        return True

    def get_keys(self) -> Ints:
        """All resident ids, ascending."""
        exported = partial(export.export_ids, self._connection, self._key)
        return followed_by(exported, lambda ids: np.sort(ids).astype(self.key_dtype, copy=False))

    def get_values(self) -> Floats:
        """All rows, in id order."""
        return followed_by(self.get_data, lambda data: data[1])

    def get_data(self) -> tuple[Ints, Floats]:
        """`(keys, values)`, in id order."""

        def finish(rows: Rows) -> tuple[Ints, Floats]:
            keys, values = rows.get_data()
            return keys.astype(self.key_dtype, copy=False), values

        return followed_by(partial(export.export_rows, self._connection, self._key, None), finish)

    def _since(self, since: str | None, full: bool | None) -> str | None:
        full = None if full is None else flag(full, "full")
        if full and since is not None:
            raise InvalidArgument(f"export of table {self.name!r}: expected since or full=True, got both")
        return self._last_cursor if since is None and full is False else since

    def export(self, since: str | None = None, *, full: bool | None = None, dtype: Any = "float32") -> Rows:
        """All rows, or what changed since a cursor. `full=False` goes on from this handle's last export.

        With `dtype` "float16", or "int8" with a scale and an offset for each row, they are kept that small.
        """
        since, dtype = self._since(since, full), checked_dtype(dtype, "export")

        def finish(rows: Rows) -> Rows:
            self._last_cursor = rows.cursor
            return rows

        return followed_by(partial(export.export_rows, self._connection, self._key, since, dtype), finish)

    def export_chunks(
        self, since: str | None = None, *, full: bool | None = None, dtype: Any = "float32"
    ) -> Iterator[Rows]:
        """`export` in bounded memory. Erasures come first; the last chunk is empty and has the cursor."""
        finished: Callable[[str], None] = partial(setattr, self, "_last_cursor")
        since, dtype = self._since(since, full), checked_dtype(dtype, "export")
        return export.export_chunks(self._connection, self._key, since, dtype, finished)

    def follow(self, interval: float = 5.0, dtype: Any = "float32") -> Follower:
        """A full export that takes a delta every `interval` seconds. Use it with `with`, or close it."""
        interval = min(real_number(interval, "follow: interval", 0.001), threading.TIMEOUT_MAX)
        dtype = checked_dtype(dtype, "follow")
        return repeatable(partial(Follower, self._connection, self._key, interval, dtype))

    def update(self, rows: Rows, replace: bool = False) -> None:
        """Erase `rows.erased` and put the rest; with `replace`, also remove all other rows. Never evicts.

        A delta must follow on from the last export that the table took.
        """
        update(self._connection, self._key, rows, flag(replace, "replace"))

    def stats(self) -> TableStats:
        """Rows, bytes and counters as the shards have them now: summed, and in `.shards` for each."""
        return table_stats(self._connection, self._key)

    def hottest(self, k: int) -> Ints:
        """The `k` ids that the policy would evict last, best first; all ids if there are no more."""
        return hottest(self._connection, self._key, whole_number(k, "hottest: k", 0, MAX_HOTTEST))

    def alter(
        self,
        *,
        capacity: int | None = None,
        optimizer: Optimizer | None = None,
        admit_after: int | None = None,
        trainable: bool | None = None,
        eviction: str | None = None,
        ttl: float | timedelta | None = None,
        export_history: int | None = None,
    ) -> None:
        """Change the spec and keep the rows, and the optimizer state too if its kind is the same.

        `ttl=0` turns expiry off.
        """
        given = {
            "capacity": capacity,
            "optimizer": optimizer,
            "admit_after": admit_after,
            "trainable": trainable,
            "eviction": eviction,
            "ttl": ttl,
            "export_history": export_history,
        }
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        checked = dataclasses.replace(self.spec, **changes)
        changes = {name: getattr(checked, name) for name in changes}
        expected = dict(changes)
        if optimizer is not None:
            changes["optimizer"] = rule_fields(optimizer)
        if ttl is not None:
            changes["ttl"] = checked.ttl or 0
        request = coordinator_pb2.AlterTableRequest(incarnation=self._key, **changes)

        def finish(done: coordinator_pb2.Operation) -> None:
            self._connection.tables.learn(done.tables[0])
            check_taken(done.tables[0].spec, expected)

        with _naming(self._connection, [self._key]):
            self._connection.change("AlterTable", request, finish)

    def clone(self, name: str, init: str | Initializer = "same") -> "Table":
        """A table with the same spec: with a copy of the rows, or empty with `init` as its initializer."""
        return clone_tables(self._connection, {name: self._key}, init, lambda clones: clones[name])


def clone_tables(
    connection: Connection, sources: dict[str, int], initializer: Any, wrap: Callable[[dict[str, Table]], Any]
) -> Any:
    fresh: Any = None if initializer == "same" else rule_fields(checked_initializer(initializer, "clone"))
    request = coordinator_pb2.CloneTablesRequest(
        sources={checked_name(name, "table"): key for name, key in sources.items()},
        initializer=fresh,
    )

    def finish(done: coordinator_pb2.Operation) -> Any:
        return wrap(
            {info.spec.name: Table(connection, connection.tables.learn(info)) for info in done.tables}
        )

    with _naming(connection, sources.values()):
        return connection.change("CloneTables", request, finish)


@contextmanager
def _naming(connection: Connection, incarnations: Iterable[int]) -> Iterator[None]:
    """The coordinator knows a dropped table only by its number."""
    try:
        yield
    except NotFound as error:
        names = " or ".join(repr(connection.tables[key].spec.name) for key in incarnations)
        raise NotFound(f"table {names}: {error}") from None
