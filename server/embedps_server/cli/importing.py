"""An import in two passes: the first checks every row and counts what it needs, the second writes."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import embedps
from embedps._jit import Ints
from embedps._placement import Placement

from . import display
from .parquet_source import Source
from .table_report import bytes_on_shard, room_on_shard

# How many ids are in memory at once, roughly.
_BUCKET_IDS = 1 << 20
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class _Buckets:
    """Ids on disk, split by a hash, so that sets of any size can be compared a bucket at a time."""

    def __init__(self, folder: Path, name: str, count: int) -> None:
        self.files = [folder / f"{name}-{bucket}" for bucket in range(count)]
        for file in self.files:
            file.touch()

    def add(self, ids: Ints) -> None:
        buckets = (ids.astype(np.uint64) * _GOLDEN_RATIO >> np.uint64(32)) % np.uint64(len(self.files))
        order = np.argsort(buckets)
        used, starts = np.unique(buckets[order], return_index=True)
        for bucket, piece in zip(used, np.split(ids[order], starts[1:]), strict=False):
            with self.files[bucket].open("ab") as file:
                file.write(piece.data)

    def __iter__(self) -> Iterator[Ints]:
        for file in self.files:
            ids = np.sort(np.fromfile(file, np.int64))
            yield np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


class Import:
    """The counts are of distinct ids, as the table was during the check."""

    def __init__(self, table: embedps.Table, source: Source, replace: bool, folder: Path) -> None:
        self._table, self._source = table, source
        resident = np.array([shard.rows for shard in table.stats().shards])
        scanned = int(resident.sum()) if replace else 0
        count = 1 + (source.rows + len(source.erased) + scanned) // _BUCKET_IDS
        arriving, doomed, self._leaving = (_Buckets(folder, name, count) for name in ("in", "out", "gone"))
        with display.progress("Checking rows", source.rows + scanned) as advance:
            for ids, _ in source.batches():
                arriving.add(ids)
                advance(len(ids))
            doomed.add(source.erased)
            for chunk in table.export_chunks() if replace else ():
                doomed.add(chunk.ids)
                advance(len(chunk.ids))
        placement, shards = Placement.of(table.spec.index_num, len(resident)), len(resident)
        self.added = self.overwritten = self.removed = 0
        self.growth = np.zeros(shards, np.int64)
        with display.progress("Checking room", count) as advance:
            for ids, candidates, file in zip(arriving, doomed, self._leaving.files, strict=True):
                new = ids[~table.contains(ids)]
                gone = np.setdiff1d(candidates, ids, assume_unique=True)
                gone = gone[table.contains(gone)]
                gone.tofile(file)
                self.growth += np.bincount(placement.owners(new), minlength=shards)
                self.growth -= np.bincount(placement.owners(gone), minlength=shards)
                self.added += len(new)
                self.overwritten += len(ids) - len(new)
                self.removed += len(gone)
                advance(1)
        self.needed: Ints = resident + self.growth

    def apply(self) -> None:
        try:
            with display.progress("Importing", self.removed + self._source.rows) as advance:
                for ids in self._leaving:
                    advance(self._table.erase(ids))
                for ids, values in self._source.batches():
                    self._table.update(embedps.Rows(ids, values))
                    advance(len(ids))
        except (embedps.Unavailable, embedps.CapacityExceeded) as error:
            raise type(error)(f"{error}. Earlier rows are imported; importing again is safe") from None


def _check_room(spec: embedps.TableSpec, job: Import, cluster: embedps.ClusterStatus) -> None:
    shards = len(cluster.shards)
    for shard, needed, growth in zip(cluster.shards, job.needed.tolist(), job.growth.tolist(), strict=True):
        what = f"table {spec.name!r} would have {needed:,} rows on shard {shard.index}"
        if needed > (capacity := spec._shard_capacity(shard.index, shards)):
            raise embedps.CapacityExceeded(
                f"{what}, which holds {capacity:,}; nothing was changed. "
                f"psctl table alter --capacity {job.needed.max() * shards} makes room"
            )
        if spec.name not in shard.tables:
            raise embedps.Unavailable(f"{shard.problem}; nothing was changed")
        # Both are upper bounds; the second is the closer one if erased rows have left room.
        size = min(
            shard.tables[spec.name].bytes + growth * spec.row_bytes,
            bytes_on_shard(spec, shard.index, shards, needed),
        )
        if growth > 0 and size > (room := room_on_shard(spec.name, shard)):
            raise embedps.CapacityExceeded(
                f"{what}, in {display.size(size)}, but its memory budget leaves {display.size(room)}; "
                "nothing was changed"
            )


@contextlib.contextmanager
def checked_import(
    client: embedps.Client, table: embedps.Table, source: Source, replace: bool
) -> Iterator[Import]:
    """Raises unless all rows are sound and fit. Nothing changes before `apply`."""
    with tempfile.TemporaryDirectory(prefix="embedps-import-") as folder:
        job = Import(table, source, replace, Path(folder))
        _check_room(table.spec, job, client.status())
        yield job
