"""The catalog on a full disk."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import embedps
from tests.support.coordinator_world import QuickDisk, World, no_space, table_spec

_IN_SMALL_DISK = [
    "unshare",
    "-Urm",
    "sh",
    "-c",
    'mount -t tmpfs -o size=2m,nr_inodes=99 none "$0" && exec "$@"',
]


class FillingDisk(QuickDisk):
    """Once it is full, no file is made or grows: whatever is freed, someone else takes at once."""

    full = False

    def _check(self, fd, size):
        if self.full and size > os.fstat(fd).st_size:
            raise no_space()

    def create(self, path, overwrite=False):
        if self.full and not path.exists():
            raise no_space()
        return super().create(path, overwrite)

    def write(self, fd, pieces, offset):
        self._check(fd, offset + sum(map(len, pieces)))
        super().write(fd, pieces, offset)

    def allocate(self, fd, start, stop):
        self._check(fd, stop)
        super().allocate(fd, start, stop)


def drop_everything_on_a_full_disk(world, fill):
    world.change("create_table", spec=table_spec("a"))
    world.change("create_checkpoint", name="saved")
    # The catalog's last step before the disk fills is a large one.
    world.change("clone_tables", sources={f"copy-{number}": 1 for number in range(300)})
    fill()
    world.start_coordinator()
    before, sent = world.state(), len(world.sent)
    with pytest.raises(OSError, match=r"No space left.*coordinator/catalog"):
        world.change("clone_tables", sources={f"more-{number}": 1 for number in range(300)})
    assert (world.state(), world.sent[sent:]) == (before, [])
    deleting = world.request("delete_checkpoint", name="saved")
    world.send(*deleting)
    fill()
    world.start_coordinator()
    assert world.send(*deleting).done
    for info in world.transactions.catalog.latest.tables:
        world.change("drop_table", name=info.spec.name)
        fill()
    world.start_coordinator()
    assert world.state()[1:] == ([], {})


def test_any_number_of_drops_needs_no_room(tmp_path):
    disk = FillingDisk()
    drop_everything_on_a_full_disk(World(tmp_path, disk), lambda: setattr(disk, "full", True))


@pytest.mark.slow
def test_nor_on_a_real_disk_with_no_block_and_no_inode_left(tmp_path):
    if subprocess.run([*_IN_SMALL_DISK, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs in a namespace")
    command = [*_IN_SMALL_DISK, tmp_path, sys.executable, "-m", "tests.coordinator.test_room", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_folder_without_a_spare_still_deletes_checkpoints_and_gets_one_when_there_is_room(tmp_path):
    world = World(tmp_path, disk := FillingDisk())
    world.change("create_table", spec=table_spec("a"))
    world.change("create_checkpoint", name="saved")
    (tmp_path / "coordinator/catalog.spare").unlink()
    disk.full = True
    world.start_coordinator()
    world.idle()
    world.change("delete_checkpoint", name="saved")
    with pytest.raises(embedps.NotFound):
        world.change("delete_checkpoint", name="saved")
    disk.full = False
    world.idle(60)
    disk.full = True
    world.change("drop_table", name="a")
    assert world.state() == (2, [], {})


if __name__ == "__main__":
    folder, numbers = Path(sys.argv[1]), itertools.count()

    def fill_up():
        with contextlib.suppress(OSError), (folder / "blocks").open("ab", buffering=0) as file:
            file.write(bytes(2 << 20))
        with contextlib.suppress(OSError):
            for number in numbers:
                (folder / str(number)).touch()

    drop_everything_on_a_full_disk(World(folder / "data"), fill_up)
