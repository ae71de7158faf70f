"""The rows that a catalog change restores, kept in the shard's own folder: the checkpoint may go tomorrow."""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

from embedps.v1.control_pb2 import Change
from embedps.v1.storage_pb2 import TableHeader
from embedps_server.log.folder import RESTORE, ShardFolder
from embedps_server.log.frames import Frame, FrameReader, Progress, new_file, open_file, open_stream
from embedps_server.log.images import load_exact, read_images, write_headers, write_piece
from embedps_server.log.kinds import COMMIT, RESTORE_FILE
from embedps_server.store.capture import Piece
from embedps_server.store.table import Table
from embedps_server.store.table_share import Home


def write_restored(
    folder: ShardFolder,
    change: Change,
    headers: Sequence[TableHeader],
    pieces: Iterable[Piece],
    progress: Progress,
) -> None:
    with new_file(folder.disk, folder.file(RESTORE, change.revision), RESTORE_FILE, change.id) as writer:
        write_headers(writer, headers)
        for piece in pieces:
            progress(write_piece(writer, piece))
        folder.disk.sync(writer.fd)
    folder.disk.sync_path(folder.path)


def restored_count(change: Change) -> int:
    """How many tables the change's file has. With none, there is no file."""
    return sum(key not in change.unreadable for key in change.restore.positions)


def restored_revision(frame: Frame) -> int:
    """That of the file which this journal record needs; 0 if it needs none."""
    if frame.kind != COMMIT:
        return 0
    change = Change.FromString(frame.message)
    return change.revision if restored_count(change) else 0


def check_restored(folder: ShardFolder, frame: Frame) -> Iterator[None]:
    """Read the file that this record needs, a chunk to a step. Raises DataLoss unless it is whole."""
    change = Change.FromString(frame.message)
    with open_file(folder.disk, folder.file(RESTORE, change.revision), RESTORE_FILE, change.id) as reader:
        for _ in read_images(reader, restored_count(change)):
            yield None


def read_restored(
    folder: ShardFolder, change: Change, home: Home, opened: BinaryIO | None = None
) -> dict[int, Table]:
    """`opened` is the change's file, if that is open already."""
    if not (count := restored_count(change)):
        return {}
    path = folder.file(RESTORE, change.revision)
    with opened or open_stream(folder.disk, path) as stream:
        return load_exact(FrameReader(stream, str(path), RESTORE_FILE, change.id), count, home)
