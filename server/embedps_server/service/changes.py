"""What each of the coordinator's changes does. They run one at a time."""

import contextlib
import dataclasses
import json
import logging
import secrets
import time

from embedps._checks import checked_name
from embedps._errors import AlreadyExists, DataLoss, InvalidArgument, NotFound
from embedps._limits import MAX_METADATA_BYTES
from embedps._spec import TableSpec, rule_from_message, spec_from_message, spec_to_message
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.control_pb2 import CheckpointFiles, WriteCheckpointRequest
from embedps.v1.coordinator_pb2 import Operation
from embedps.v1.storage_pb2 import Manifest
from embedps_server.durability.manifests import Manifests
from embedps_server.service.shard_group import ShardGroup
from embedps_server.service.transactions import Draft, Transactions, by_incarnation, by_name, patience_of

_log = logging.getLogger("embedps")


class Changes:
    def __init__(self, transactions: Transactions, shards: ShardGroup, manifests: Manifests) -> None:
        self._transactions, self._shards, self._manifests = transactions, shards, manifests

    def _draft(self) -> Draft:
        return Draft(self._transactions.catalog)

    def _commit(
        self, draft: Draft, attempt: messages.Attempt, what: str, result: Operation | None = None
    ) -> Operation:
        result = self._transactions.commit(draft, attempt, result or Operation())
        _log.info("%s", what)
        return result

    def existing(self, request: messages.CreateTableRequest) -> Operation | None:
        """The answer to a request for a table that is already there."""
        wanted = spec_from_message(request.spec)
        info = self._draft().tables.get(wanted.name)
        if info is None:
            return None
        if differences := _differences(spec_from_message(info.spec), wanted):
            raise AlreadyExists(f"table {wanted.name!r} exists with another spec: {differences}")
        return Operation(tables=[info])

    def create_table(self, request: messages.CreateTableRequest) -> Operation:
        if (result := self.existing(request)) is not None:
            return result
        draft = self._draft()
        draft.set(spec_to_message(spec_from_message(request.spec)))
        return self._commit(draft, request.attempt, f"created table {request.spec.name!r}")

    def alter_table(self, request: messages.AlterTableRequest) -> Operation:
        draft = self._draft()
        spec = spec_from_message(by_incarnation(draft.tables.values(), request.incarnation).spec)
        given = {field.name: value for field, value in request.ListFields() if field.has_presence}
        del given["attempt"]
        if "optimizer" in given:
            given["optimizer"] = rule_from_message(request.optimizer)
        draft.set(spec_to_message(dataclasses.replace(spec, **given)))
        return self._commit(draft, request.attempt, f"altered table {spec.name!r}: {given}")

    def drop_table(self, request: messages.DropTableRequest) -> Operation:
        draft = self._draft()
        del draft.tables[by_name(draft.tables.values(), request.name).spec.name]
        return self._commit(draft, request.attempt, f"dropped table {request.name!r}")

    def clone_tables(self, request: messages.CloneTablesRequest) -> Operation:
        draft = self._draft()
        for name, source in sorted(request.sources.items()):
            spec = spec_from_message(by_incarnation(self._transactions.catalog.latest.tables, source).spec)
            if name in draft.tables:
                raise AlreadyExists(f"cannot clone table {spec.name!r}: table {name!r} exists")
            empty = request.HasField("initializer")
            initializer = rule_from_message(request.initializer) if empty else spec.initializer
            info = draft.set(spec_to_message(dataclasses.replace(spec, name=name, initializer=initializer)))
            if not empty:
                draft.change.copies[info.incarnation] = source
        return self._commit(draft, request.attempt, f"cloned tables as {sorted(request.sources)}")

    def create_checkpoint(self, request: messages.CreateCheckpointRequest) -> Operation:
        name, attempt = checked_name(request.name, "checkpoint"), request.attempt
        _check_metadata(request.metadata)
        if self._manifests.exists(name):
            # The coordinator may have died between writing it and saying so.
            with contextlib.suppress(DataLoss):
                if (manifest := self._manifests.read(name)).attempt == attempt.id:
                    self._manifests.tidy(name)
                    return Operation(checkpoint=manifest.info)
            if not request.overwrite:
                raise AlreadyExists(f"checkpoint {name!r} exists; pass overwrite to replace it")
        latest = self._transactions.catalog.latest
        tables = [by_name(latest.tables, each) for each in sorted(set(request.tables))] or list(latest.tables)
        files = CheckpointFiles(name=name, version=secrets.randbits(64))
        order = WriteCheckpointRequest(
            cluster=latest.cluster, files=files, tables=[t.incarnation for t in tables]
        )
        self._transactions.settle(patience_of(attempt))
        try:
            work = self._shards.call("WriteCheckpoint", order, patience_of(attempt))
            info = messages.CheckpointInfo(
                name=name,
                created=time.time_ns() // 1000,
                tables=[table.spec for table in tables],
                metadata=request.metadata,
                shards=latest.shards,
                rows=work.rows,
                bytes=work.bytes,
            )
            self._manifests.write(Manifest(info=info, version=files.version, attempt=attempt.id))
        finally:
            with contextlib.suppress(OSError):
                self._manifests.tidy(name)
        _log.info("wrote checkpoint %r: %d rows", name, work.rows)
        return Operation(checkpoint=info)

    def restore_checkpoint(self, request: messages.RestoreCheckpointRequest) -> Operation:
        manifest = self._manifests.read(request.name)
        positions = {spec.name: position for position, spec in enumerate(manifest.info.tables)}
        draft = self._draft()
        source = draft.change.restore
        source.files.name, source.files.version, source.shards = (
            request.name,
            manifest.version,
            manifest.info.shards,
        )
        for name in sorted(set(request.tables)) or positions:
            if name not in positions:
                raise NotFound(
                    f"checkpoint {request.name!r} has no table {name!r:.200}, only {list(positions)}"
                )
            info = draft.set(manifest.info.tables[positions[name]], restored=True)
            source.positions[info.incarnation] = positions[name]
        what = f"restored checkpoint {request.name!r}"
        return self._commit(draft, request.attempt, what, Operation(checkpoint=manifest.info))

    def delete_checkpoint(self, request: messages.DeleteCheckpointRequest) -> Operation:
        name, transactions = checked_name(request.name, "checkpoint"), self._transactions
        if transactions.catalog.latest.restore.files.name == name:
            # A shard that has yet to commit that restore may need the files again.
            transactions.settle(patience_of(request.attempt))

        def note(attempt: messages.Attempt) -> None:
            # Deleting is how a full disk gets room, so it cannot depend on a write.
            with contextlib.suppress(OSError):
                transactions.record(attempt, Operation())

        # Tells a repeat after the coordinator's death from a request for a checkpoint that never was.
        begun = messages.Attempt(id=f"{request.attempt.id}/begun")
        if transactions.finished(begun) is None:
            self._manifests.tidy(name)
            self._manifests.require(name)
            note(begun)
        self._manifests.delete(name)
        note(request.attempt)
        _log.info("deleted checkpoint %r", name)
        return Operation()


def _differences(present: TableSpec, wanted: TableSpec) -> str:
    pairs = {
        field.name: (getattr(present, field.name), getattr(wanted, field.name))
        for field in dataclasses.fields(present)
    }
    pairs = {"dim": (present.dim, wanted.dim)} | {
        name: pair for name, pair in pairs.items() if name != "value_shape"
    }
    return "; ".join(
        f"{name} is {has!r}, not {asked!r}" for name, (has, asked) in pairs.items() if has != asked
    )


def _check_metadata(text: str) -> None:
    with contextlib.suppress(ValueError, RecursionError):
        if len(text.encode()) <= MAX_METADATA_BYTES and isinstance(json.loads(text or "{}"), dict):
            return
    raise InvalidArgument(f"metadata: expected a JSON object of at most {MAX_METADATA_BYTES:,} bytes")
