"""One shard's share of a checkpoint: writing it, and building its tables from any number of shards'."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from embedps._placement import Placement
from embedps._spec import spec_from_message
from embedps.v1.control_pb2 import Change, CheckpointFiles, Work
from embedps.v1.table_pb2 import TableInfo
from embedps_server.durability import disk
from embedps_server.durability.frames import new_file, open_file
from embedps_server.durability.locations import Location
from embedps_server.durability.manifests import parts_folder
from embedps_server.durability.table_file import StoredImage, write_table
from embedps_server.store.image import load_exact, load_rows
from embedps_server.store.table import Table

_PART, _RESTORED = b"PART", b"RSTR"


def _part_path(files: CheckpointFiles, position: int, shard: int) -> str:
    return f"{parts_folder(files)}/table-{position}-shard-{shard}"


class Parts:
    def __init__(self, location: Location, index: int, shards: int) -> None:
        self._location, self._index, self._shards = location, index, shards
        self.bytes_moved = 0

    def _progress(self, size: int) -> None:
        self.bytes_moved += size

    @contextmanager
    def writing(self, files: CheckpointFiles) -> Iterator[Callable[[Sequence[Table]], Work]]:
        """Gives a function that drafts tables while they hold still. The slow part follows the block."""
        drafts: dict[str, Path] = {}

        def draft(tables: Sequence[Table]) -> Work:
            work = Work()
            for position, table in enumerate(tables):
                path = _part_path(files, position, self._index)
                drafts[path] = self._location.draft(path)
                with new_file(drafts[path], _PART, files.version) as writer:
                    write_table(writer, table, self._progress)
                work.rows += len(table)
                work.bytes += writer.size
            return work

        try:
            yield draft
            for path, written in drafts.items():
                self._location.publish(written, path, self._progress)
        except Exception:
            for written in drafts.values():
                disk.remove(written)
            raise

    def load(self, change: Change, afford: Callable[[int], None]) -> tuple[dict[int, Table], Work]:
        """The tables that `change` restores. Every byte of them is verified."""
        tables: dict[int, Table] = {}
        work = Work()
        for info in _restored(change):
            taken = sum(table.bytes for table in tables.values())
            table, dropped = self._load_table(change, info, lambda size, taken=taken: afford(taken + size))  # type: ignore[misc]
            tables[info.incarnation] = table
            work.rows += len(table)
            work.dropped += dropped
        return tables, work

    def _load_table(
        self, change: Change, info: TableInfo, afford: Callable[[int], None]
    ) -> tuple[Table, int]:
        source, spec = change.restore, spec_from_message(info.spec)
        mine = Placement.of(spec.index_num, self._shards).span(self._index, spec.index_num)
        theirs = Placement.of(spec.index_num, source.shards)
        images, expected_rows = [], 0
        with ExitStack() as stack:
            for shard in range(source.shards):
                span = theirs.span(shard, spec.index_num)
                overlap = min(span.stop, mine.stop) - max(span.start, mine.start)
                # Shard 0 also verifies the files that no id can be in.
                if overlap <= 0 and (span or self._index):
                    continue
                path = _part_path(source.files, source.positions[info.incarnation], shard)
                reader = stack.enter_context(self._location.open(path, _PART, source.files.version))
                images.append(image := StoredImage(reader, self._progress))
                if (image.header.index, image.header.info.spec) != (shard, info.spec):
                    raise reader.damaged("it belongs to another table or shard")
                expected_rows += image.header.rows * overlap // max(span.stop - span.start, 1)
            afford(expected_rows * spec.row_bytes)
            return load_rows(info, self._index, self._shards, images)

    def keep(self, path: Path, change: Change, tables: dict[int, Table]) -> None:
        """Save restored tables in the shard's own folder: the checkpoint may be deleted tomorrow."""
        with new_file(path, _RESTORED, change.id) as writer:
            for info in _restored(change):
                write_table(writer, tables[info.incarnation], self._progress)
        disk.sync_path(path)
        disk.sync_path(path.parent)


def load_kept(path: Path, change: Change) -> dict[int, Table]:
    with open_file(path, _RESTORED, change.id) as reader:
        return {info.incarnation: load_exact(StoredImage(reader)) for info in _restored(change)}


def _restored(change: Change) -> list[TableInfo]:
    return [info for info in change.tables if info.incarnation in change.restore.positions]
