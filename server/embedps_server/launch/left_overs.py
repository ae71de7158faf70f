"""Which replicas' folders a cluster has done with, and deleting them."""

import contextlib
import errno
import functools
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from embedps._core.errors import DataLoss
from embedps._core.files import Files
from embedps.v1.nodes_pb2 import NodeReport
from embedps_server.launch.shard_folders import CLUSTER_FILE, is_ours, name_of
from embedps_server.lineup import Lineup
from embedps_server.log.life_file import LIFE

log = logging.getLogger("embedps")

# A folder gets this after its name before it is deleted, so that half of one never passes for a replica's.
_DISCARDED = ".discarded"
# What a replica writes. Those that say whose folder it is come last.
_OWN_FILES = ("journal-*", "restore-*", "snapshot-*", "spare*", "reserve", LIFE, CLUSTER_FILE)


class Witness(Protocol):
    """See `CoordinatorServer`."""

    def cluster_id(self) -> int: ...

    def life_in_step(self, seat: int) -> int | None: ...

    def is_whole(self) -> bool: ...


def is_unseated(folder: NodeReport.Folder, lineup: Lineup, witness: Witness) -> bool:
    """Whether the catalog knows of it, and has no use for it."""
    formations = filter(None, (lineup.present, lineup.coming))
    if any(each.epoch == folder.epoch and folder.replica < each.replicas for each in formations):
        return False
    if folder.epoch == lineup.present.epoch:
        is_known = witness.life_in_step(folder.shard % lineup.present.shards) is not None
    else:
        is_known = folder.epoch <= lineup.last_epoch
    return is_ours(folder, witness.cluster_id()) and (is_known or not folder.has_rows)


def left_overs(folders: Iterable[NodeReport.Folder], lineup: Lineup, witness: Witness) -> list[str]:
    """Rows go only while the present shards have all of theirs: the catalog may be an old copy."""
    unseated = [folder for folder in folders if is_unseated(folder, lineup, witness)]
    is_whole = any(folder.has_rows for folder in unseated) and witness.is_whole()
    return [name_of(folder) for folder in unseated if is_whole or not folder.has_rows]


def sign_of_old_catalog(
    folders: Iterable[NodeReport.Folder], lineup: Lineup, cluster: int
) -> DataLoss | None:
    for folder in folders:
        if folder.has_rows and is_ours(folder, cluster) and folder.epoch > lineup.last_epoch:
            return DataLoss(
                f"the catalog is older than the folder {name_of(folder)}: the cluster has been scaled since. "
                "Put the latest back, or take this one away and run psctl catalog rebuild"
            )
    return None


def _delete_own_files(folder: Path) -> None:
    for pattern in _OWN_FILES:
        for file in folder.glob(pattern):
            file.unlink()


@functools.cache
def _say_once(text: str) -> None:
    log.warning("%s", text)


def _put_in_bin(folder: Path) -> None:
    try:
        folder.rename(folder.with_name(folder.name + _DISCARDED))
        log.info("deleting the folder %s, which the cluster no longer needs", folder.name)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        _delete_own_files(folder)
        _say_once(f"emptied the mount point {folder}, which the cluster no longer needs")


def discard(folder: Path) -> bool:
    """Has `empty_the_bin` delete it. False if it has to be tried again."""
    try:
        if (lock := Files().lock(folder)) is None:
            return False
        os.close(lock)
        _put_in_bin(folder)
    except OSError as error:
        _say_once(f"cannot delete {folder.name}, which the cluster no longer needs: {error}")
        return False
    return True


def empty_the_bin(data_dir: str) -> None:
    for folder in Path(data_dir).glob(f"shard-*{_DISCARDED}"):
        if not folder.is_symlink():
            shutil.rmtree(folder, ignore_errors=True)
            continue
        # It leads to another disk, where there may be more than the replica's files.
        with contextlib.suppress(OSError):
            _delete_own_files(folder)
            folder.unlink()
