"""An import in two passes: the first checks every row and counts what it needs, the second writes."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import embedps
from embedps._calls.failures import after_changes, before_changes
from embedps._calls.room import check_room
from embedps._core.jit import Ints
from embedps._core.placement import Placement
from embedps._export.imports import Arrival
from embedps._transport.link import SCALED
from embedps_server.cli.output import display, printer
from embedps_server.readers import arrays, word_source
from embedps_server.readers.array_source import ArraySource
from embedps_server.readers.parquet_source import ParquetSource, is_parquet
from embedps_server.readers.sources import Choices, Source

# How many ids are in memory at once, roughly.
_BUCKET_IDS = 1 << 20


def open_source(path: Path, choices: Choices) -> Source:
    """By its name's ending. Parquet may have any."""
    suffix = "" if path.is_dir() or is_parquet(path) else path.suffix.lower()
    if suffix in arrays.READERS:
        return ArraySource(path, choices)
    if suffix in (".csv", ".tsv", ".json", ".jsonl", ".h5", ".pkl"):
        endings = ", ".join([*arrays.READERS, *word_source.SUFFIXES])
        raise embedps.InvalidArgument(f"{path} is not a Parquet file, and its name ends in none of {endings}")
    return (word_source.WordSource if suffix in word_source.SUFFIXES else ParquetSource)(path, choices)


def create_to_fit(client: embedps.Client, name: str, path: Path, source: Source) -> embedps.Table:
    """A matrix gets a table of its size. Other ids get twice the room: they fall unevenly on shards."""
    contents = source.contents
    if contents.is_delta or not contents.value_shape:
        why = "is a delta" if contents.is_delta else "has no rows"
        raise embedps.InvalidArgument(f"--create: {path} {why}, so no table can be made to fit it")
    if contents.is_numbered:
        return client.create_table(name, contents.value_shape, index_num=max(contents.rows, 1))
    return client.create_table(
        name, contents.value_shape, 2 * contents.rows + 100 * len(client.status().shards)
    )


def _warn(message: str) -> None:
    printer.note(f"warning: {message}")


def _distinct(ids: Ints) -> Ints:
    ids = np.sort(ids)
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


class _Buckets:
    """Ids on disk, split by a hash, so that sets of any size can be compared a bucket at a time.

    Sets with one salt are split alike. It is secret, so that no choice of ids fills one bucket.
    """

    def __init__(self, folder: Path, name: str, count: int, salt: str) -> None:
        self._salt = salt
        self.files = [folder / f"{name}-{bucket}" for bucket in range(count)]
        for file in self.files:
            file.touch()

    def add(self, ids: Ints) -> None:
        ids = _distinct(ids)
        buckets = embedps.hash_ids(ids, self._salt) % len(self.files)
        order = np.argsort(buckets)
        used, starts = np.unique(buckets[order], return_index=True)
        for bucket, piece in zip(used, np.split(ids[order], starts[1:]), strict=False):
            with self.files[bucket].open("ab") as file:
                file.write(piece.data)

    def __iter__(self) -> Iterator[Ints]:
        return (_distinct(np.fromfile(file, np.int64)) for file in self.files)


class Import:
    """The counts are of distinct ids, as the table was during the check."""

    def __init__(self, table: embedps.Table, source: Source, replace: bool, folder: Path) -> None:
        self._table, self._source, self._replace = table, source, replace
        resident = np.array([shard.rows for shard in table.stats().shards])
        contents, (lowest, highest) = source.contents, table.spec._id_range
        self._arrival = Arrival(
            table._connection, table._key, contents.is_delta, contents.since, contents.cursor
        )
        self._arrival.check(_warn)
        # An id that the table cannot have needs no erasing.
        erased = contents.erased[(lowest <= contents.erased) & (contents.erased <= highest)]
        scanned = int(resident.sum()) if replace else 0
        count = 1 + (source.contents.rows + len(erased) + scanned) // _BUCKET_IDS
        salt = secrets.token_hex(16)
        arriving, doomed, self._leaving = (
            _Buckets(folder, name, count, salt) for name in ("in", "out", "gone")
        )
        with display.progress("Checking rows", source.contents.rows + scanned) as advance:
            for ids, _ in source.batches(table.spec):
                arriving.add(ids)
                advance(len(ids))
            doomed.add(erased)
            for chunk in table.export_chunks() if replace else ():
                doomed.add(chunk.ids)
                advance(len(chunk.ids))
        placement, shards = Placement.of(table.spec.index_num, len(resident)), len(resident)
        self.added = self.overwritten = self.removed = 0
        self.arriving, self.leaving = np.zeros((2, shards), np.int64)
        with display.progress("Checking room", count) as advance:
            for ids, candidates, file in zip(arriving, doomed, self._leaving.files, strict=True):
                new = ids[~table.contains(ids)]
                gone = np.setdiff1d(candidates, ids, assume_unique=True)
                gone = gone[table.contains(gone)]
                gone.tofile(file)
                self.arriving += np.bincount(placement.owners(new), minlength=shards)
                self.leaving += np.bincount(placement.owners(gone), minlength=shards)
                self.added += len(new)
                self.overwritten += len(ids) - len(new)
                self.removed += len(gone)
                advance(1)
        self.needed: Ints = resident + self.arriving - self.leaving

    def apply(self) -> None:
        self._arrival.begin(self._replace)
        try:
            with display.progress("Importing", self.removed + self._source.contents.rows) as advance:
                for ids in self._leaving:
                    advance(self._table.erase(ids))
                for ids, values in self._source.batches(self._table.spec):
                    self._table.update(embedps.Rows(ids, values))
                    advance(len(ids))
        except (embedps.Error, OSError) as error:
            cause = error if isinstance(error, embedps.Error) else embedps.Error(str(error))
            changes = "some rows may be imported or removed, and importing again is safe"
            raise after_changes(cause, changes) from None
        self._arrival.end(self.added + self.overwritten, _warn)


def _check_room(table: embedps.Table, job: Import, cluster: embedps.ClusterStatus) -> None:
    spec, shards = table.spec, len(cluster.shards)
    if shards != len(job.needed):
        raise embedps.Unavailable(SCALED)
    for shard, needed in zip(cluster.shards, job.needed.tolist(), strict=True):
        what = f"table {spec.name!r} would have {needed:,} rows on shard {shard.index}"
        if needed > (capacity := spec._shard_capacity(shard.index, shards)):
            raise embedps.CapacityExceeded(
                f"{what}, which holds {capacity:,}; nothing was changed. "
                f"psctl table alter --capacity {job.needed.max() * shards} makes room"
            )
        if spec.name not in shard.tables:
            raise embedps.Unavailable(f"{shard.problem}; nothing was changed")
    check_room(table._connection, table._key, job.leaving, job.arriving, f"import into table {spec.name!r}")


@contextlib.contextmanager
def checked_import(
    client: embedps.Client, table: embedps.Table, source: Source, replace: bool
) -> Iterator[Import]:
    """Raises unless all rows are sound and fit. Nothing changes before `apply`."""

    def check(folder: str) -> Import:
        try:
            job = Import(table, source, replace, Path(tempfile.mkdtemp(dir=folder)))
        except embedps.InvalidArgument as error:
            raise before_changes(error) from None
        _check_room(table, job, client.status())
        return job

    with tempfile.TemporaryDirectory(prefix="embedps-import-") as folder:
        yield table._connection.in_one_epoch(lambda _: check(folder))
