"""The coordinator's one file. Writing it is what commits a change."""

from pathlib import Path

from embedps._errors import InvalidArgument
from embedps.v1.storage_pb2 import Catalog
from embedps_server.durability import disk
from embedps_server.durability.frames import MESSAGE, new_file, open_file
from embedps_server.service.config import Durability

_TYPE = b"CTLG"


def catalog_path(folder: Path) -> Path:
    return folder / "catalog"


def write_catalog(folder: Path, catalog: Catalog) -> None:
    draft = catalog_path(folder).with_suffix(".tmp")
    with new_file(draft, _TYPE, 0) as writer:
        writer.append(MESSAGE, catalog.SerializeToString())
    disk.publish(draft, catalog_path(folder))


def check_folder(folder: Path, shards: int, durability: Durability) -> Catalog | None:
    """The catalog in `folder`, if there is one. Raises if a cluster like this cannot go on from it."""
    if not catalog_path(folder).exists():
        return None
    with open_file(catalog_path(folder), _TYPE, 0) as reader:
        catalog: Catalog = reader.message(Catalog)
    way = "take a checkpoint, start a cluster on a new data folder with that checkpoint folder, and restore"
    if catalog.latest.shards != shards:
        raise InvalidArgument(
            f"{folder.parent} holds a cluster of {catalog.latest.shards} shards, not {shards}. "
            f"To change the number, start it with {catalog.latest.shards}, {way}."
        )
    if catalog.durable != (durability != "none"):
        had = '"journal" or "fsync"' if catalog.durable else '"none"'
        raise InvalidArgument(
            f'{folder.parent} holds a cluster with durability {had}, not "{durability}". '
            f"To change that, {way}."
        )
    return catalog
