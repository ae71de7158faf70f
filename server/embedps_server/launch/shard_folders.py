"""The replicas' folders in a node's data folder, and the mark on one that its shard has left behind."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from embedps._core.errors import DataLoss
from embedps._core.files import drafted
from embedps.v1.nodes_pb2 import NodeReport
from embedps_server.config import FIRST_EPOCH
from embedps_server.launch.posts import parse_name, shard_name
from embedps_server.log.life_file import LIFE, read_life
from embedps_server.machine.disk import Disk

# In the folder itself, so that it outlasts the head's memory and goes wherever the old rows go.
_MARK = "outdated"
# Has the id of the cluster whose rows these are.
CLUSTER_FILE = "cluster"


def folder_reports(data_dir: str) -> list[NodeReport.Folder]:
    """Of those that are not outdated."""
    reports = []
    for folder in sorted(Path(data_dir).glob("shard-*")):
        if (parsed := parse_name(folder.name)) and not os.path.exists(folder / _MARK):
            shard, replica, epoch = parsed
            has_rows = any(folder.glob("snapshot-*[0-9]"))
            report = NodeReport.Folder(shard=shard, replica=replica, epoch=epoch, has_rows=has_rows)
            if stored := read_life(Disk(), folder):
                report.life, report.cluster = stored.life, stored.cluster
            with contextlib.suppress(OSError, ValueError):
                report.cluster = report.cluster or int((folder / CLUSTER_FILE).read_text(), 16)
            reports.append(report)
    return reports


def note_cluster(folder: Path, cluster: int) -> None:
    file, line = folder / CLUSTER_FILE, f"{cluster:016x}\n"
    if not file.exists() or file.read_text(errors="replace") != line:
        with drafted(file) as draft:
            draft.write_text(line)


def name_of(folder: NodeReport.Folder) -> str:
    return shard_name(folder.shard, folder.replica, folder.epoch)


def shard_folders(data_dir: str) -> list[int]:
    """The shards whose replica 0 of the first epoch is among those."""
    folders = folder_reports(data_dir)
    return sorted(each.shard for each in folders if (each.replica, each.epoch) == (0, FIRST_EPOCH))


def epochs_with_rows(folders: Iterable[NodeReport.Folder]) -> set[int]:
    return {folder.epoch for folder in folders if folder.has_rows}


def is_ours(folder: NodeReport.Folder, cluster: int) -> bool:
    """Whether it is this cluster's, or nobody's."""
    return folder.cluster == cluster if folder.cluster else not folder.has_rows


def end_lives(data_dir: str) -> None:
    """For a copy of a data folder, whose replicas would pass for those that they were copied from."""
    for folder in folder_reports(data_dir):
        Path(data_dir, name_of(folder), LIFE).unlink(missing_ok=True)


def is_empty(folder: Path) -> bool:
    """A folder that cannot be read may well have rows."""
    try:
        return _MARK in (names := os.listdir(folder)) or set(names) <= {CLUSTER_FILE}
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def mark_outdated(folder: Path) -> None:
    with drafted(folder / _MARK):
        pass


def unmark(folder: Path) -> None:
    (folder / _MARK).unlink(missing_ok=True)


def refuse_outdated(folder: Path) -> None:
    if (folder / _MARK).exists():
        raise DataLoss(
            f"{folder} is an old copy: the shard has since run from another. "
            f"Put that in its place or, to go back to these rows, remove {folder / _MARK}"
        )
