"""The calls that a shard serves."""

from typing import Any

import numpy as np

from embedps._checks import INT64_MAX, real_number
from embedps._errors import CapacityExceeded, InvalidArgument
from embedps._jit import Ints
from embedps._wire.layout import split
from embedps._wire.precision import ROW_DTYPES, narrow
from embedps.v1 import shard_pb2
from embedps_server.store import export
from embedps_server.store.id_checks import check_ids
from embedps_server.store.row_call import Afford, Allocate, RowCall
from embedps_server.store.sessions import Outcome
from embedps_server.store.table import NO_IDS, Found, Gradients, Table


def _find_and_make_room(tables: list[Table], lists: list[Ints], afford: Afford) -> list[Found]:
    found = list(map(Table.find, tables, lists))
    afford(sum([table.growth(each.absent) for table, each in zip(tables, found, strict=True) if each.absent]))
    for table, each in zip(tables, found, strict=True):
        table.make_room(len(each.ids), each.absent)
    return found


class Lookup(RowCall):
    """Its outcome is each table's number of evicted ids, then each table's fence."""

    method, request_type, kind = "Lookup", shard_pb2.LookupRequest, 1

    def _row_dtype(self) -> str:
        return self.request.row_dtype or "float32"

    def _read(self, *columns: Any) -> None:
        self.ids = self._lists(columns[0], columns[1], "ids")
        self._reinit = self._lists(columns[2], columns[3], "reinit") if len(columns[3]) else []
        self._values = self._row_values()
        self.reply_bytes = self._values * ROW_DTYPES[self._row_dtype()].itemsize
        training = self.request.training[: len(self.ids) + 1] or [0] * len(self.ids)
        if len(training) != len(self.ids) or any(map(int.__gt__, training, map(len, self.ids))):
            raise InvalidArgument(f"training: expected a count within each list of ids, got {training[:20]}")
        self._training = [
            ids[: count * table.spec.trainable]
            for table, ids, count in zip(self.tables, self.ids, training, strict=True)
        ]
        self.changes = bool(self._reinit) or any(map(len, self._training))
        self._found: list[Found] = []

    def _outcome_size(self) -> int:
        return 2 * len(self.tables)

    def prepare(self, afford: Afford) -> None:
        self._found = _find_and_make_room(self.tables, self._training, afford)

    def apply(self) -> Outcome:
        for table, ids in zip(self.tables, self._reinit, strict=False):
            if len(ids) and table.spec.trainable:
                table.reinitialize(ids)
        evicted = list(map(Table.train, self.tables, self._found))
        for table, found in zip(self.tables, self._found, strict=True):
            table.remember(found)
        fences = [table.clock for table in self.tables]
        return Outcome(self.kind, [*map(len, evicted), *fences], np.concatenate(evicted))

    def reply(self, outcome: Outcome | None, message: shard_pb2.Reply, allocate: Allocate) -> None:
        count = len(self.tables)
        if outcome is None:
            outcome = Outcome(self.kind, [0] * count + [table.clock for table in self.tables], NO_IDS)
        sent, lengths, evicted = allocate(self.layouts.reply, (self._values, count, len(outcome.evicted)))
        lengths[:], evicted[:] = outcome.numbers[:count], outcome.evicted
        message.fences.extend(outcome.numbers[count:])
        exact = sent if sent.dtype == np.float32 else np.empty(len(sent), np.float32)
        for i, (table, ids, rows) in enumerate(zip(self.tables, self.ids, self._rows(exact), strict=True)):
            known = self._found and len(self._found[i].ids) == len(ids)
            table.read(self._found[i].slots if known else table.find(ids).slots, rows)
        if exact is not sent:
            narrow(exact, sent)


class Push(RowCall):
    method, request_type, kind = "Push", shard_pb2.PushRequest, 2
    repeats_tables = True

    def _row_dtype(self) -> str:
        columns = self.request.call.columns
        return columns[-1].dtype if columns and columns[-1].dtype in ROW_DTYPES else "float32"

    def _read(self, *columns: Any) -> None:
        self.ids = split(columns[1], columns[0].tolist())
        fences = self.request.fences[: len(self.ids) + 1] or [0] * len(self.ids)
        if len(fences) != len(self.ids) or max(fences) > INT64_MAX:
            raise InvalidArgument(f"fences: expected one from a lookup for each list, got {fences[:20]}")
        self._parts: dict[Table, list[Gradients]] = {}
        gradients = self._checked_rows(columns[2], "gradients")
        for table, ids, rows, fence in zip(self.tables, self.ids, gradients, fences, strict=True):
            # Ids that a lookup brought have been checked and found already.
            slots = table.recall(ids, fence)
            if slots is None:
                check_ids(table, ids, "ids")
            self._parts.setdefault(table, []).append(Gradients(ids, rows, fence, slots))
        self._rates = {key: real_number(lr, "lr", 0) for key, lr in self.request.learning_rates.items()}
        if self._rates.keys() - self.request.call.tables:
            raise InvalidArgument("learning_rates: expected only tables of this call")

    def _outcome_size(self) -> int:
        return 2

    def prepare(self, afford: Afford) -> None:
        for table in self._parts:
            if not table.spec.trainable:
                raise InvalidArgument(f"table {table.spec.name!r} is not trainable")

    def apply(self) -> Outcome:
        self._updates = {table: table.accept(parts) for table, parts in self._parts.items()}
        updates = self._updates.values()
        counts = [sum([each.applied for each in updates]), sum([each.stale for each in updates])]
        return Outcome(self.kind, counts, NO_IDS)

    def finish(self) -> None:
        for table, update in self._updates.items():
            table.step(update, self._rates.get(table.info.incarnation, table.spec.optimizer.lr))


class Put(RowCall):
    method, request_type, kind = "Put", shard_pb2.PutRequest, 3

    def _read(self, *columns: Any) -> None:
        self.ids = self._lists(columns[0], columns[1], "ids")
        self._values = self._checked_rows(columns[2], "values")

    def _outcome_size(self) -> int:
        return len(self.tables)

    def prepare(self, afford: Afford) -> None:
        self._found = _find_and_make_room(self.tables, self.ids, afford)
        for table, found in zip(self.tables, self._found, strict=True):
            if self.request.never_evict and len(table) + found.absent > table.capacity:
                raise CapacityExceeded(
                    f"table {table.spec.name!r}: {found.absent:,} new rows do not fit beside "
                    f"{len(table):,}; the shard holds {table.capacity:,}"
                )

    def apply(self) -> Outcome:
        evicted = list(map(Table.put, self.tables, self._found, self._values))
        return Outcome(self.kind, list(map(len, evicted)), np.concatenate(evicted))

    def reply(self, outcome: Outcome, message: shard_pb2.Reply, allocate: Allocate) -> None:
        lengths, evicted = allocate(self.layouts.reply, (len(self.tables), len(outcome.evicted)))
        lengths[:], evicted[:] = outcome.numbers, outcome.evicted


class Erase(RowCall):
    method, request_type, kind = "Erase", shard_pb2.IdsRequest, 4

    def apply(self) -> Outcome:
        return Outcome(self.kind, [sum(map(Table.erase, self.tables, self.ids))], NO_IDS)


class Clear(RowCall):
    method, request_type, kind = "Clear", shard_pb2.IdsRequest, 5

    def _read(self, *columns: Any) -> None:
        pass

    def prepare(self, afford: Afford) -> None:
        self._cleared = {table.info.incarnation: table.cleared() for table in self.tables}

    def apply(self) -> Outcome:
        self.state.tables = self.state.tables | self._cleared
        return Outcome(self.kind, [sum(map(len, self.tables))], NO_IDS)


class Contains(RowCall):
    method, request_type = "Contains", shard_pb2.IdsRequest

    def reply(self, outcome: None, message: shard_pb2.Reply, allocate: Allocate) -> None:
        slots = np.concatenate([found.slots for found in map(Table.find, self.tables, self.ids)])
        allocate(self.layouts.reply, [len(slots)])[0][:] = slots >= 0


class Export(RowCall):
    method, request_type = "Export", shard_pb2.ExportRequest

    def _read(self, *columns: Any) -> None:
        if len(self.tables) != 1:
            raise InvalidArgument(f"expected one table, got {len(self.tables)}")
        self._since = columns[0][:3].tolist()

    def reply(self, outcome: None, message: shard_pb2.Reply, allocate: Allocate) -> None:
        table, scan, ids_only = self.tables[0], message.scan, self.request.ids_only
        going_on = self.request.HasField("scan")
        scan.CopyFrom(self.request.scan if going_on else export.begin(table, self._since, self.state.process))
        if scan.process != self.state.process:
            scan.stage = scan.INTERRUPTED
        slots, gone = export.next_page(table, self._since, scan, ids_only)
        sizes = (len(slots), 0 if ids_only else len(slots) * table.width, len(gone))
        ids, values, erased = allocate(self.layouts.reply, sizes)
        ids[:], erased[:] = table.directory.entries["id"][slots], gone
        if not ids_only:
            table.read(slots, values.reshape(-1, table.width))


CALLS: tuple[type[RowCall], ...] = (Lookup, Push, Put, Erase, Clear, Contains, Export)
