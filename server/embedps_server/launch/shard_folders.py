"""The shards' folders in a node's data folder, and the mark on one that its shard has left behind."""

import os
import re
import shutil
from pathlib import Path

from embedps._core.errors import DataLoss
from embedps._core.files import drafted
from embedps.v1.nodes_pb2 import NodeReport
from embedps_server.launch.settings import shard_name
from embedps_server.log.life_file import LIFE, read_life
from embedps_server.machine.disk import Disk

# In the folder itself, so that it outlasts the head's memory and goes wherever the old rows go.
_MARK = "outdated"


def replica_folders(data_dir: str) -> list[tuple[int, int]]:
    """The shard and the replica of each folder here that is not outdated."""
    folders = (folder for folder in Path(data_dir).glob("shard-*") if not os.path.exists(folder / _MARK))
    names = (re.fullmatch(r"shard-(\d{1,9})(?:-replica-([1-9]))?", folder.name) for folder in folders)
    return sorted((int(name[1]), int(name[2] or 0)) for name in names if name)


def shard_folders(data_dir: str) -> list[int]:
    """The shards whose replica 0 is among those."""
    return [index for index, replica in replica_folders(data_dir) if replica == 0]


def report_of(data_dir: str, index: int, replica: int) -> NodeReport.Folder:
    folder = Path(data_dir, shard_name(index, replica))
    report = NodeReport.Folder(shard=index, replica=replica, has_rows=any(folder.glob("snapshot-*[0-9]")))
    if stored := read_life(Disk(), folder):
        report.life, report.cluster = stored.life, stored.cluster
    return report


def end_lives(data_dir: str) -> None:
    """For a copy of a data folder, whose replicas would pass for those that they were copied from."""
    for index, replica in replica_folders(data_dir):
        Path(data_dir, shard_name(index, replica), LIFE).unlink(missing_ok=True)


def is_empty(data_dir: str, index: int) -> bool:
    """A folder that cannot be read may well have rows."""
    try:
        return _MARK in (names := os.listdir(Path(data_dir, shard_name(index)))) or not names
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def mark_outdated(data_dir: str, index: int) -> None:
    with drafted(Path(data_dir, shard_name(index), _MARK)):
        pass


def unmark(folder: Path) -> None:
    (folder / _MARK).unlink(missing_ok=True)


def discard(folder: Path) -> None:
    if folder.is_symlink():
        shutil.rmtree(folder.resolve(), ignore_errors=True)
        folder.unlink()
    else:
        shutil.rmtree(folder)


def refuse_outdated(folder: Path) -> None:
    if (folder / _MARK).exists():
        raise DataLoss(
            f"{folder} is an old copy: the shard has since run from another. "
            f"Put that in its place or, to go back to these rows, remove {folder / _MARK}"
        )
