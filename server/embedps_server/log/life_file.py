"""The file `life` in a replica's folder."""

from contextlib import closing, suppress

from embedps._core.errors import DataLoss
from embedps.v1.replication_pb2 import StoredLife
from embedps_server.log.folder import ShardFolder
from embedps_server.log.frames import FrameWriter, open_file
from embedps_server.log.kinds import LIFE_FILE, MESSAGE


def read_life(folder: ShardFolder) -> StoredLife | None:
    with suppress(DataLoss), open_file(folder.disk, folder.life, LIFE_FILE, 0) as reader:
        return reader.message(StoredLife)
    return None


def write_life(folder: ShardFolder, life: StoredLife) -> None:
    """In place, so that a full disk takes it. One that is cut short reads as none, which is safe."""
    disk, path = folder.disk, folder.life
    disk.make_folder(folder.path)
    with closing(FrameWriter(disk, path, disk.create(path, overwrite=True))) as writer:
        writer.begin(LIFE_FILE, 0)
        writer.append(MESSAGE, life.SerializeToString())
        writer.sync()
    disk.sync_path(folder.path)
