"""The catalog change that restores tables from a checkpoint."""

import copy
from collections.abc import Mapping

from embedps._core.errors import NotFound
from embedps.v1.storage_pb2 import Manifest
from embedps_server.coordinator.edit import CatalogEdit


def add_restore(edit: CatalogEdit, manifest: Manifest, sources: Mapping[str, str]) -> None:
    """`sources` has, for each table to replace or create, its name in the checkpoint."""
    saved, restore = manifest.info, edit.change.restore
    positions = {spec.name: position for position, spec in enumerate(saved.tables)}
    restore.files.name, restore.files.version, restore.shards = saved.name, manifest.version, saved.shards
    for name, source in sources.items():
        if source not in positions:
            raise NotFound(f"checkpoint {saved.name!r} has no table {source!r:.200}, only {list(positions)}")
        spec = copy.deepcopy(saved.tables[positions[source]])
        spec.name = name
        restore.positions[edit.set(spec, restored=True).incarnation] = positions[source]
