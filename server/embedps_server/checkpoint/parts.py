"""One shard's parts of a checkpoint: writing them, and building its tables from any number of shards'."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from operator import attrgetter
from pathlib import Path

from embedps._core.errors import AlreadyExists, DataLoss, InvalidArgument, NotFound, StorageUnavailable
from embedps._core.placement import Placement, overlap
from embedps.v1.control_pb2 import Change, CheckpointFiles, RestoreSource, Work
from embedps.v1.storage_pb2 import Manifest, TableHeader
from embedps.v1.table_pb2 import TableInfo
from embedps_server.checkpoint.locations import Location
from embedps_server.checkpoint.manifests import Manifests, parts_folder
from embedps_server.log.frames import FrameWriter, new_file
from embedps_server.log.images import read_images, write_headers, write_piece
from embedps_server.log.kinds import PART_FILE
from embedps_server.machine.threads import Steps
from embedps_server.store.arrays import with_fewer_slots
from embedps_server.store.capture import Piece
from embedps_server.store.image import ColumnChunk
from embedps_server.store.loading import Loader, worth_most
from embedps_server.store.table import Table
from embedps_server.store.table_share import Home, TableShare

# Told the least memory that the tables so far will take. It raises if there is no room for that.
CheckMemory = Callable[[int], object]


def _part_path(files: CheckpointFiles, position: int, shard: int) -> str:
    return f"{parts_folder(files)}/table-{position}-shard-{shard}"


class Parts:
    def __init__(self, location: Location) -> None:
        self._location = location
        self.bytes_moved = 0

    def count_bytes(self, size: int) -> None:
        self.bytes_moved += size

    def write(
        self, files: CheckpointFiles, headers: Sequence[TableHeader], pieces: Iterable[Piece], work: Work
    ) -> Steps:
        """Write a part for each header, and add them up in `work`."""
        # After the tables' instant is fixed. A request that came late would save rows from after the call.
        if self._manifest_of(files) is not None:
            raise AlreadyExists(f"checkpoint {files.name!r} is complete, and its parts stay as they are")
        location, disk = self._location, self._location.disk
        paths = [_part_path(files, position, header.index) for position, header in enumerate(headers)]
        drafts: list[Path] = []
        try:
            for path, header in zip(paths, headers, strict=True):
                drafts.append(location.draft(path))
                with new_file(disk, drafts[-1], PART_FILE, files.version) as writer:
                    write_headers(writer, [header])
                work.rows += header.rows
            # One file is open at a time, however many tables there are.
            for position, its_pieces in itertools.groupby(pieces, attrgetter("table")):
                yield from self._append(drafts[position], its_pieces)
            for path, draft in zip(paths, drafts, strict=True):
                work.bytes += disk.size(draft)
                location.publish(draft, path, self.count_bytes)
        except Exception as error:
            for draft in drafts:
                with contextlib.suppress(OSError):
                    disk.remove(draft)
            if isinstance(error, OSError):
                raise StorageUnavailable(
                    f"cannot write {location.show(parts_folder(files))}: {error}"
                ) from error
            raise

    def _append(self, draft: Path, pieces: Iterable[Piece]) -> Steps:
        disk = self._location.disk
        with closing(
            FrameWriter(disk, draft, disk.create(draft, overwrite=True), disk.size(draft))
        ) as writer:
            for piece in pieces:
                self.count_bytes(write_piece(writer, piece._replace(table=0)))
                yield None
            writer.uncache_beyond(1 << 20, sync=True)

    def load(
        self, change: Change, home: Home, check_memory: CheckMemory, decided: bool = False
    ) -> tuple[dict[int, Table], Work]:
        """The tables that `change` restores. Every byte of them is verified."""
        tables: dict[int, Table] = {}
        work = Work()

        def check_beside_loaded(size: int) -> None:
            check_memory(size + sum(len(each) * each.share.least_row_bytes for each in tables.values()))

        saved_names = self._saved_names(change.restore.files) if change.restore.positions else {}
        for info in change.tables:
            if info.incarnation in change.restore.positions:
                name = saved_names.get(change.restore.positions[info.incarnation], info.spec.name)
                source = _Source(self._location, change.restore, info, name, home, self.count_bytes)
                try:
                    table, dropped = source.load(check_beside_loaded, decided)
                except OSError as error:
                    folder = self._location.show(parts_folder(change.restore.files))
                    raise StorageUnavailable(f"cannot read {folder}: {error}") from error
                tables[info.incarnation] = table
                work.rows += len(table)
                work.dropped += dropped
        return tables, work

    def _saved_names(self, files: CheckpointFiles) -> dict[int, str]:
        """By position, if the manifest still says. A table may be restored under another name."""
        manifest = self._manifest_of(files) or Manifest()
        return {position: spec.name for position, spec in enumerate(manifest.info.tables)}

    def _manifest_of(self, files: CheckpointFiles) -> Manifest | None:
        with contextlib.suppress(NotFound, DataLoss, InvalidArgument):
            if (manifest := Manifests(self._location).read(files.name)).version == files.version:
                return manifest
        return None


class _Source:
    """The parts that can hold this shard's rows of one table."""

    def __init__(
        self,
        location: Location,
        restore: RestoreSource,
        info: TableInfo,
        saved_name: str,
        home: Home,
        progress: Callable[[int], None],
    ) -> None:
        self._location, self._restore, self._progress = location, restore, progress
        self._saved_spec = copy.deepcopy(info.spec)
        self._saved_spec.name = saved_name
        self._share = share = TableShare(info, home)
        index_num = share.spec.index_num
        mine, theirs = share.placement.span(home.index, index_num), Placement.of(index_num, restore.shards)
        spans = {shard: theirs.span(shard, index_num) for shard in range(restore.shards)}
        # Shard 0 also verifies the files that no id can be in.
        self._shards = [
            shard for shard, span in spans.items() if overlap(span, mine) or not (span or home.index)
        ]

    def _images(self) -> Iterator[tuple[TableHeader, Iterator[ColumnChunk]]]:
        """Each one's chunks are good until the next is asked for."""
        files, info = self._restore.files, self._share.info
        for shard in self._shards:
            path = _part_path(files, self._restore.positions[info.incarnation], shard)
            with self._location.open(path, PART_FILE, files.version) as reader:
                items = read_images(reader, 1)
                header = next(items)
                assert isinstance(header, TableHeader)
                if (header.index, header.info.spec) != (shard, self._saved_spec):
                    raise reader.damaged("it belongs to another table or shard")
                yield header, self._counted(items)

    def _counted(self, items: Iterator[TableHeader | ColumnChunk]) -> Iterator[ColumnChunk]:
        for chunk in items:
            assert isinstance(chunk, ColumnChunk)
            self._progress(chunk.values.nbytes)
            yield chunk

    def load(self, check_memory: CheckMemory, decided: bool) -> tuple[Table, int]:
        """The table, and how many rows it has no room for."""
        share, wanted, dropped = self._share, None, 0
        rows = sum(header.rows for header, _ in self._images())
        if rows > share.capacity:
            wanted, dropped = worth_most(share, self._images())
            rows = sum(int(mask.sum()) for mask in wanted)
        if wanted is not None or self._restore.shards == share.home.shards:
            check_memory(rows * share.least_row_bytes)
        if decided:
            table = with_fewer_slots(lambda most: Table(TableShare(share.info, share.home, most)), rows)
        else:
            table = Table(share)
        loader = Loader(table, exact=False)
        for position, (header, chunks) in enumerate(self._images()):
            loader.begin(header, None if wanted is None else wanted[position])
            for chunk in chunks:
                loader.add(chunk)
                if chunk.column == "id":
                    check_memory(loader.rows * share.least_row_bytes)
        loader.finish()
        return table, dropped
