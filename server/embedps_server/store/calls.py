"""The calls that a shard serves."""

import numpy as np

from embedps._core.checks import INT64_MAX, real_number
from embedps._core.errors import CapacityExceeded, InvalidArgument
from embedps._core.jit import Ints, Mask
from embedps._wire.layout import Columns, split
from embedps._wire.precision import ROW_DTYPES, check_fits, narrow
from embedps.v1 import shard_pb2
from embedps_server.store import export
from embedps_server.store.gradients import Summand
from embedps_server.store.id_checks import check_ids
from embedps_server.store.row_call import Allocate, ClaimRoom, RowCall
from embedps_server.store.sessions import Outcome
from embedps_server.store.state import ShardState
from embedps_server.store.table import NO_IDS, Found, Table


def _find_and_make_room(tables: list[Table], lists: list[Ints], claim_room: ClaimRoom) -> list[Found]:
    found = list(map(Table.find, tables, lists))
    claim_room(
        sum([table.growth_by(each.absent) for table, each in zip(tables, found, strict=True) if each.absent])
    )
    for table, each in zip(tables, found, strict=True):
        table.make_room(len(each.ids), each.absent)
    return found


def _fences(request: shard_pb2.PushRequest | shard_pb2.IdsRequest, lists: int) -> list[int]:
    fences = request.fences[: lists + 1] or [0] * lists
    if len(fences) != lists or max(fences) > INT64_MAX:
        raise InvalidArgument(f"fences: expected one from a lookup for each list, got {fences[:20]}")
    return fences


class Lookup(RowCall):
    """Its outcome is each table's number of evicted ids, then each table's fence."""

    method, request_type = "Lookup", shard_pb2.LookupRequest
    uses_rows = True

    def _row_dtype(self) -> str:
        return self.request.row_dtype or "float32"

    def _read(self, columns: Columns) -> None:
        self.ids = self._lists(columns, "ids")
        self._reinit = self._lists(columns, "reinit") if len(columns["reinit:values"]) else []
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
        self._were_absent: list[Mask] = []

    def earlier_outcome(self) -> Outcome | None:
        if self.changes or not self.request.call.HasField("ticket"):
            return super().earlier_outcome()
        # Its tables may have been frozen since it was applied.
        outcome = self.state.sessions.kept(self.request.call.ticket)
        return outcome if outcome is not None and self._could_give(outcome) else None

    def _outcome_size(self) -> int:
        return 2 * len(self.tables)

    def prepare(self, claim_room: ClaimRoom) -> None:
        self._found = _find_and_make_room(self.tables, self._training, claim_room)
        if self.request.report_absent:
            self._were_absent = [found.slots < 0 for found in self._found]

    def _apply(self) -> Outcome:
        for table, ids in zip(self.tables, self._reinit, strict=False):
            if len(ids) and table.spec.trainable:
                table.reinitialize(ids)
        evicted = list(map(Table.train, self.tables, self._found))
        for table, found in zip(self.tables, self._found, strict=True):
            table.recent.remember(found.ids, table.clock, found.slots, len(self.state.sessions.active))
        fences = [table.clock for table in self.tables]
        return Outcome(self.method, [*map(len, evicted), *fences], np.concatenate(evicted))

    def reply(self, outcome: Outcome | None, message: shard_pb2.Reply, allocate: Allocate) -> None:
        count = len(self.tables)
        if outcome is None:
            outcome = Outcome(self.method, [0] * count + [table.clock for table in self.tables], NO_IDS)
        sizes = {"embeddings": self._values, "evicted:lengths": count, "evicted:values": len(outcome.evicted)}
        columns = allocate(self.layouts.reply, sizes)
        columns["evicted:lengths"][:], columns["evicted:values"][:] = outcome.numbers[:count], outcome.evicted
        message.fences.extend(outcome.numbers[count:])
        sent = columns["embeddings"]
        absent: list[Mask] = []
        exact = sent if sent.dtype == np.float32 else np.empty(len(sent), np.float32)
        for i, (table, ids, rows) in enumerate(zip(self.tables, self.ids, self._rows(exact), strict=True)):
            trained = len(self._training[i])
            if self._found and trained == len(ids):
                table.read(self._found[i].slots, rows)
                absent += self._were_absent[i : i + 1]
                continue
            slots = table.find(ids).slots
            table.read(slots, rows)
            absent.append(slots < 0)
            if self._were_absent:
                absent[-1][:trained] = self._were_absent[i]
            table.read_counters.read_misses += (misses := int(np.count_nonzero(absent[-1][trained:])))
            table.read_counters.read_hits += len(ids) - trained - misses
        if self.request.report_absent:
            message.absent = np.packbits(np.concatenate(absent)).tobytes()
        if exact is not sent:
            narrow(exact, sent)


class Push(RowCall):
    method, request_type = "Push", shard_pb2.PushRequest
    repeats_tables = True
    counts = ("applied", "stale")

    def _row_dtype(self) -> str:
        for column in self.request.call.columns[:]:
            if column.name == "gradients" and column.dtype in ROW_DTYPES:
                return column.dtype
        return "float32"

    def _read(self, columns: Columns) -> None:
        self.ids = split(columns["ids:values"], columns["ids:lengths"].tolist())
        fences = _fences(self.request, len(self.ids))
        self._summands: dict[Table, list[Summand]] = {}
        gradients = self._checked_rows(columns["gradients"], "gradients")
        for table, ids, rows, fence in zip(self.tables, self.ids, gradients, fences, strict=True):
            # Ids that a lookup brought have been checked and found already.
            slots = table.recent.recall(ids, fence)
            if slots is None:
                check_ids(table, ids, "ids")
            self._summands.setdefault(table, []).append(Summand(ids, rows, fence, slots))
        self._rates = {key: real_number(lr, "lr", 0) for key, lr in self.request.learning_rates.items()}
        if self._rates.keys() - self.request.call.tables:
            raise InvalidArgument("learning_rates: expected only tables of this call")

    def _outcome_size(self) -> int:
        return 2

    def prepare(self, claim_room: ClaimRoom) -> None:
        for table in self._summands:
            if not (table.spec.trainable or self.request.begun):
                raise InvalidArgument(f"table {table.spec.name!r} is not trainable")
        claim_room(0)

    def _apply(self) -> Outcome:
        self._updates = {table: table.accept(summands) for table, summands in self._summands.items()}
        updates = self._updates.values()
        counts = [sum([each.applied for each in updates]), sum([each.stale for each in updates])]
        return Outcome(self.method, counts, NO_IDS)

    def finish(self) -> None:
        for table, update in self._updates.items():
            lr = self._rates.get(table.info.incarnation, table.spec.optimizer.lr)
            table.step(update, lr, self.state.keeps_rows_finite)


class Put(RowCall):
    method, request_type = "Put", shard_pb2.PutRequest
    uses_rows = True

    def _read(self, columns: Columns) -> None:
        self.ids = self._lists(columns, "ids")
        self._values = self._checked_rows(columns["values"], "values")
        for table, ids, rows in zip(self.tables, self.ids, self._values, strict=True):
            check_fits(ids, rows, table.spec, f"table {table.spec.name!r}")

    def _outcome_size(self) -> int:
        return len(self.tables)

    def prepare(self, claim_room: ClaimRoom) -> None:
        self._found = _find_and_make_room(self.tables, self.ids, claim_room)
        for table, found in zip(self.tables, self._found, strict=True):
            if self.request.never_evict and len(table) + found.absent > table.capacity:
                raise CapacityExceeded(
                    f"table {table.spec.name!r}: {found.absent:,} new rows do not fit beside "
                    f"{len(table):,}; the shard holds {table.capacity:,}"
                )

    def _apply(self) -> Outcome:
        evicted = list(map(Table.put, self.tables, self._found, self._values))
        return Outcome(self.method, list(map(len, evicted)), np.concatenate(evicted))

    def reply(self, outcome: Outcome, message: shard_pb2.Reply, allocate: Allocate) -> None:
        sizes = {"evicted:lengths": len(self.tables), "evicted:values": len(outcome.evicted)}
        columns = allocate(self.layouts.reply, sizes)
        columns["evicted:lengths"][:], columns["evicted:values"][:] = outcome.numbers, outcome.evicted


class Erase(RowCall):
    method, request_type = "Erase", shard_pb2.IdsRequest
    counts = ("erased",)

    def _apply(self) -> Outcome:
        return Outcome(self.method, [sum(map(Table.erase, self.tables, self.ids))], NO_IDS)


class Clear(RowCall):
    method, request_type = "Clear", shard_pb2.IdsRequest
    counts = ("erased",)

    def _read(self, columns: Columns) -> None:
        pass

    def prepare(self, claim_room: ClaimRoom) -> None:
        self._cleared = {table.info.incarnation: table.cleared() for table in self.tables}

    def _apply(self) -> Outcome:
        self.state.tables = self.state.tables | self._cleared
        return Outcome(self.method, [sum(map(len, self.tables))], NO_IDS)


class Contains(RowCall):
    method, request_type = "Contains", shard_pb2.IdsRequest
    repeats_tables = True
    changes = False

    def reply(self, outcome: None, message: shard_pb2.Reply, allocate: Allocate) -> None:
        fences = _fences(self.request, len(self.ids))
        present = np.concatenate(list(map(Table.holds, self.tables, self.ids, fences)))
        allocate(self.layouts.reply, {"present": len(present)})["present"][:] = present


class Export(RowCall):
    method, request_type = "Export", shard_pb2.ExportRequest
    changes = False

    def _read(self, columns: Columns) -> None:
        if len(self.tables) != 1:
            raise InvalidArgument(f"expected one table, got {len(self.tables)}")
        self._since = columns["since"][:3].tolist()

    def reply(self, outcome: None, message: shard_pb2.Reply, allocate: Allocate) -> None:
        table, scan, ids_only = self.tables[0], message.scan, self.request.ids_only
        going_on = self.request.HasField("scan")
        scan.CopyFrom(self.request.scan if going_on else export.begin(table, self._since, self.state.process))
        slots, gone = export.next_page(table, self._since, self.state.process, scan, ids_only)
        sizes = {
            "ids": len(slots),
            "values": 0 if ids_only else len(slots) * table.width,
            "erased": len(gone),
        }
        columns = allocate(self.layouts.reply, sizes)
        columns["ids"][:], columns["erased"][:] = table.directory.entries["id"][slots], gone
        if not ids_only:
            table.read(slots, columns["values"].reshape(-1, table.width))


def expire(state: ShardState, record: shard_pb2.Call) -> None:
    """A shard's own call, which no client makes."""
    table = state.table(record.tables[0])
    table.age_by(record.elapsed[0])
    table.expire()


CALLS: dict[str, type[RowCall]] = {
    call.method: call for call in (Lookup, Push, Put, Erase, Clear, Contains, Export)
}
