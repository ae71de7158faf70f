"""What each of the coordinator's changes does. They run one at a time.

One that raises `Unanswered` has taken effect, or may have, and a repeat finishes it. After any other
error, nothing has changed.
"""

import contextlib
import dataclasses
import json
import logging

from embedps._core.checks import checked_name
from embedps._core.errors import AlreadyExists, DataLoss, InvalidArgument, NotFound, StorageUnavailable
from embedps._core.limits import MAX_METADATA_BYTES
from embedps._core.spec import refuse_unknown_settings, rule_from_message, spec_from_message, spec_to_message
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.control_pb2 import CheckpointFiles, WriteCheckpointRequest
from embedps.v1.coordinator_pb2 import Operation
from embedps.v1.storage_pb2 import Manifest
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.coordinator.edit import CatalogEdit, by_incarnation, by_name
from embedps_server.coordinator.restores import add_restore
from embedps_server.coordinator.shards import PrimaryChanged, Shards, patience_of
from embedps_server.coordinator.transactions import Transactions
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import unanswered_on_failure

_log = logging.getLogger("embedps")
_MOST_CURSOR_CHARS = 32 << 10


class Changes:
    def __init__(
        self, transactions: Transactions, shards: Shards, manifests: Manifests, machine: Machine
    ) -> None:
        self._transactions, self._shards, self._manifests = transactions, shards, manifests
        self._clock, self._random = machine.clock, machine.random

    def _commit(
        self, edit: CatalogEdit, attempt: messages.Attempt, what: str, result: Operation | None = None
    ) -> Operation:
        result = self._transactions.commit(edit, attempt, result or Operation())
        _log.info("%s", what)
        return result

    def existing(self, request: messages.CreateTableRequest) -> Operation | None:
        """The answer to a request for a table that is already there."""
        refuse_unknown_settings(request.spec, f"table {request.spec.name!r:.130}")
        wanted = spec_from_message(request.spec)
        tables = self._transactions.catalog.latest.tables
        info = next((each for each in tables if each.spec.name == wanted.name), None)
        if info is None:
            return None
        if differences := spec_from_message(info.spec)._differences(wanted):
            raise AlreadyExists(f"table {wanted.name!r} exists with another spec: {differences}")
        return Operation(tables=[info])

    def create_table(self, request: messages.CreateTableRequest) -> Operation:
        if (result := self.existing(request)) is not None:
            return result
        edit = self._transactions.edit()
        edit.set(spec_to_message(spec_from_message(request.spec)))
        return self._commit(edit, request.attempt, f"created table {request.spec.name!r}")

    def alter_table(self, request: messages.AlterTableRequest) -> Operation:
        edit = self._transactions.edit()
        spec = spec_from_message(by_incarnation(edit.tables.values(), request.incarnation).spec)
        refuse_unknown_settings(request, f"the change to table {spec.name!r}")
        given = {field.name: value for field, value in request.ListFields() if field.has_presence}
        del given["attempt"]
        imported = given.pop("imported", None)
        if len(request.imported) > _MOST_CURSOR_CHARS:
            raise InvalidArgument(f"imported: expected a cursor, got {len(request.imported):,} characters")
        if "optimizer" in given:
            given["optimizer"] = rule_from_message(request.optimizer)
        info = edit.set(spec_to_message(dataclasses.replace(spec, **given)))
        if imported is not None:
            info.imported = imported
        return self._commit(
            edit, request.attempt, f"altered table {spec.name!r}: {given or 'its last import'}"
        )

    def drop_table(self, request: messages.DropTableRequest) -> Operation:
        edit = self._transactions.edit()
        del edit.tables[by_name(edit.tables.values(), request.name).spec.name]
        return self._commit(edit, request.attempt, f"dropped table {request.name!r}")

    def clone_tables(self, request: messages.CloneTablesRequest) -> Operation:
        edit = self._transactions.edit()
        for name, source in sorted(request.sources.items()):
            spec = spec_from_message(by_incarnation(self._transactions.catalog.latest.tables, source).spec)
            if name in edit.tables:
                raise AlreadyExists(f"cannot clone table {spec.name!r}: table {name!r} exists")
            empty = request.HasField("initializer")
            initializer = rule_from_message(request.initializer) if empty else spec.initializer
            info = edit.set(spec_to_message(dataclasses.replace(spec, name=name, initializer=initializer)))
            if not empty:
                edit.change.copies[info.incarnation] = source
        return self._commit(edit, request.attempt, f"cloned tables as {sorted(request.sources)}")

    def create_checkpoint(self, request: messages.CreateCheckpointRequest) -> Operation:
        name = checked_name(request.name, "checkpoint")
        _check_metadata(request.metadata)
        # An earlier try may have ended between writing it and saying so.
        manifest = self._written_by(request)
        while manifest is None:
            with contextlib.suppress(PrimaryChanged):
                manifest = self._write_checkpoint(request)
        with unanswered_on_failure(f"checkpoint {name!r} is written, but not yet for good"):
            self._manifests.sync(name)
            self._tidy_if_possible(name)
            _log.info("wrote checkpoint %r: %d rows", name, manifest.info.rows)
            return Operation(checkpoint=manifest.info)

    def _written_by(self, request: messages.CreateCheckpointRequest) -> Manifest | None:
        manifest = self._manifest_of(request.name)
        return manifest if manifest is not None and manifest.attempt == request.attempt.id else None

    def _manifest_of(self, name: str) -> Manifest | None:
        """A damaged one is blank: its checkpoint can still be replaced or deleted."""
        try:
            return self._manifests.read(name)
        except NotFound:
            return None
        except DataLoss:
            return Manifest()

    def _tidy_if_possible(self, name: str) -> None:
        with contextlib.suppress(StorageUnavailable):
            self._manifests.tidy(name)

    def _write_checkpoint(self, request: messages.CreateCheckpointRequest) -> Manifest:
        name, patience, latest = request.name, patience_of(request.attempt), self._transactions.catalog.latest
        if self._manifests.exists(name) and not request.overwrite:
            raise AlreadyExists(f"checkpoint {name!r} exists; pass overwrite to replace it")
        tables = [by_name(latest.tables, each) for each in sorted(set(request.tables))] or list(latest.tables)
        files = CheckpointFiles(name=name, version=self._random.getrandbits(64))
        order = WriteCheckpointRequest(
            cluster=latest.cluster, files=files, tables=[t.incarnation for t in tables]
        )
        # What an interrupted writing left may be what fills the disk.
        self._tidy_if_possible(name)
        self._manifests.check_writable()
        self._transactions.commit_on_shards(patience)
        try:
            work = self._shards.call("WriteCheckpoint", order, patience)
            info = messages.CheckpointInfo(
                name=name,
                created=int(self._clock.time() * 1e6),
                tables=[table.spec for table in tables],
                metadata=request.metadata,
                shards=latest.shards,
                rows=work.rows,
                bytes=work.bytes,
            )
            manifest = Manifest(info=info, version=files.version, attempt=request.attempt.id)
        except Exception:
            self._tidy_if_possible(name)
            raise
        try:
            self._manifests.write(manifest)
        except Exception as error:
            with unanswered_on_failure(f"checkpoint {name!r} may have been written"):
                if self._written_by(request):
                    raise error
            self._tidy_if_possible(name)
            raise
        return manifest

    def restore_checkpoint(self, request: messages.RestoreCheckpointRequest) -> Operation:
        manifest, edit = self._manifests.read(request.name), self._transactions.edit()
        names = sorted(set(request.tables)) or [spec.name for spec in manifest.info.tables]
        add_restore(edit, manifest, {name: name for name in names})
        what = f"restored checkpoint {request.name!r}"
        return self._commit(edit, request.attempt, what, Operation(checkpoint=manifest.info))

    def restore_table_as(self, request: messages.RestoreTableAsRequest) -> Operation:
        manifest, edit = self._manifests.read(request.name), self._transactions.edit()
        if (name := checked_name(request.new_name, "table")) in edit.tables:
            raise AlreadyExists(f"table {name!r} exists; drop it first, or restore under another name")
        add_restore(edit, manifest, {name: request.table})
        what = f"restored table {request.table!r} of checkpoint {request.name!r} as {name!r}"
        return self._commit(edit, request.attempt, what, Operation(checkpoint=manifest.info))

    def release_files(self, name: str, patience: float) -> None:
        """Before a deletion: a shard that has yet to commit a restore may need the files again."""
        if self._transactions.catalog.latest.restore.files.name == name:
            self._transactions.commit_on_shards(patience)

    def delete_checkpoint(self, request: messages.DeleteCheckpointRequest) -> Operation:
        name, transactions = checked_name(request.name, "checkpoint"), self._transactions
        self.release_files(name, patience_of(request.attempt))
        # Tells a repeat from a request for a checkpoint that never was, and spares a later one of this name.
        begun = messages.Attempt(id=f"{request.attempt.id}/begun")
        present = self._created(name)
        if (target := transactions.finished(begun)) is None:
            if present is None:
                self._tidy_if_possible(name)
                raise self._manifests.not_found(name)
            target = Operation(checkpoint=messages.CheckpointInfo(created=present))
            transactions.remember(begun, target)
        if present == target.checkpoint.created:
            self._remove_manifest(name)
        with unanswered_on_failure(f"checkpoint {name!r} is deleted, but its files are not yet"):
            self._manifests.tidy(name)
            transactions.remember(request.attempt, Operation())
            _log.info("deleted checkpoint %r", name)
            return Operation()

    def _created(self, name: str) -> int | None:
        """None if there is no such checkpoint, and 0 if its manifest is damaged or of a newer release."""
        if not self._manifests.exists(name):
            return None
        with contextlib.suppress(InvalidArgument):
            manifest = self._manifest_of(name)
            return None if manifest is None else manifest.info.created
        return 0

    def _remove_manifest(self, name: str) -> None:
        try:
            self._manifests.remove(name)
        except Exception as error:
            with unanswered_on_failure(f"checkpoint {name!r} may have been deleted"):
                if not self._manifests.exists(name):
                    raise error
            raise


def _check_metadata(text: str) -> None:
    with contextlib.suppress(ValueError, RecursionError):
        if len(text.encode()) <= MAX_METADATA_BYTES and isinstance(json.loads(text or "{}"), dict):
            return
    raise InvalidArgument(f"metadata: expected a JSON object of at most {MAX_METADATA_BYTES:,} bytes")
