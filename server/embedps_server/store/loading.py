"""Filling a new table from images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.errors import DataLoss
from embedps._core.jit import Ints, Mask, Slots
from embedps.v1.storage_pb2 import TableHeader
from embedps_server.store.arrays import lazy_zeros
from embedps_server.store.eviction.policy import Progress
from embedps_server.store.image import ColumnChunk, columns_of
from embedps_server.store.table import NO_IDS, Counters, Table
from embedps_server.store.table_share import TableShare


class Loader:
    """`begin` an image and `add` its chunks, for one image after another; then `finish`.

    With `exact` the result is the very table that was saved. Otherwise it has the rows that belong to its
    shard, as if they had just been created, with their order of use, scores and ages.
    """

    def __init__(self, table: Table, exact: bool) -> None:
        self._table, self._exact = table, exact
        self._images: list[_Image] = []

    @property
    def rows(self) -> int:
        """Taken so far."""
        return sum(image.taken["id"] for image in self._images)

    def begin(self, header: TableHeader, wanted: Mask | None = None) -> None:
        """`wanted` picks the rows to take, by their position in the image."""
        table = self._table
        self._images.append(_Image(header, table.share, self.rows, wanted))
        if self._exact:
            table.clock, table.oldest_cursor = header.clock, header.oldest_cursor
            table.counters = Counters.from_message(header.counters)
            table.erasures.start_at(header.erasures - header.erasures_kept)

    def add(self, chunk: ColumnChunk) -> None:
        table, image, column = self._table, self._images[-1], chunk.column
        if column in image.whole:
            image.collect(chunk)
        elif column == "erased":
            if self._exact:
                table.erasures.record(chunk.values)
        elif self._exact or column not in ("born", "changed"):
            slot, rows = image.pick(chunk)
            table.check_size(slot + len(rows))
            if column in ("values", "state"):
                getattr(table, column)[slot : slot + len(rows)] = rows
            elif column == "score":
                table.directory.policy.set_scores(slice(slot, slot + len(rows)), rows[:, 0])
            elif column == "age":
                assert table.directory.ages
                table.directory.ages.set(slice(slot, slot + len(rows)), rows[:, 0])
            else:
                table.directory.entries[column][slot : slot + len(rows)] = rows[:, 0]

    def finish(self) -> None:
        table, images = self._table, self._images
        order = _oldest_first(images)
        if not self._exact:
            for column in ("born", "changed"):
                table.directory.entries[column][: len(order)] = table.clock
        directory = table.directory
        if directory.ages and len(images) > 1:
            order = order[np.argsort(-directory.ages.reader()(order), kind="stable")]
        directory.adopt(order)
        decay = sum(image.header.decay for image in images if image.same_shards)
        progress = Progress(sum(image.header.sheltered for image in images), decay)
        directory.take_policy(directory.policy, progress, order)
        for image in images:
            if image.same_shards:
                table.waiting.load(*image.waiting())


def worth_most(
    share: TableShare, images: Iterable[tuple[TableHeader, Iterable[ColumnChunk]]]
) -> tuple[list[Mask], int]:
    """Which rows of each image to take if there is no room for all, and how many that leaves out."""
    read, ranking = [], {"age": [NO_IDS], "score": [NO_IDS]}
    for header, chunks in images:
        read.append(image := _Image(header, share, 0, None))
        for chunk in chunks:
            if chunk.column == "id":
                image.pick(chunk)
            elif chunk.column == "recency":
                image.collect(chunk)
            elif chunk.column in ranking:
                ranking[chunk.column].append(image.pick(chunk)[1][:, 0].copy())
    order = _oldest_first(read)
    for keys in (-np.concatenate(ranking["age"]), np.concatenate(ranking["score"])):
        if len(keys):
            order = order[np.argsort(keys[order], kind="stable")]
    dropped = max(len(order) - share.capacity, 0)
    fits = np.ones(len(order), np.bool_)
    fits[order[:dropped]] = False
    ends = np.cumsum([image.taken["id"] for image in read[:-1]], dtype=np.int64)
    for image, piece in zip(read, np.split(fits, ends), strict=True):
        image.wanted[np.flatnonzero(image.wanted)] = piece
    return [image.wanted for image in read], dropped


class _Image:
    """How far one image has been read."""

    def __init__(self, header: TableHeader, share: TableShare, first_slot: int, wanted: Mask | None) -> None:
        self._share, self._first_slot, self._columns = share, first_slot, columns_of(header)
        self.header = header
        self.same_shards = header.shards == share.home.shards
        self._by_owner = wanted is None and not self.same_shards
        self.wanted = np.ones(header.rows, np.bool_) if wanted is None else wanted
        # Columns that are needed all at once.
        self.whole = {
            name: lazy_zeros((column.rows,), column.dtype)
            for name, column in self._columns.items()
            if name == "recency" or name.startswith("waiting_")
        }
        # Rows, by column.
        self._read: Counter[str] = Counter()
        self.taken: Counter[str] = Counter()

    def _advance(self, column: str, rows: int) -> slice:
        self._read[column] += rows
        return slice(self._read[column] - rows, self._read[column])

    def collect(self, chunk: ColumnChunk) -> None:
        self.whole[chunk.column][self._advance(chunk.column, len(chunk.values))] = chunk.values

    def pick(self, chunk: ColumnChunk) -> tuple[int, NDArray[Any]]:
        """The wanted rows of a chunk, and the slot for the first of them."""
        rows = chunk.values.reshape(-1, self._columns[chunk.column].width)
        wanted = self.wanted[self._advance(chunk.column, len(rows))]
        if chunk.column == "id" and self._by_owner:
            wanted[:] = self._share.placement.owners(chunk.values) == self._share.home.index
        rows = rows if wanted.all() else rows[wanted]
        self.taken[chunk.column] += len(rows)
        return self._first_slot + self.taken[chunk.column] - len(rows), rows

    def waiting(self) -> tuple[Ints, Ints]:
        order = _by_recency(self.whole["waiting_recency"])
        return self.whole["waiting_id"][order], self.whole["waiting_count"][order]


def _by_recency(recency: Slots) -> Slots:
    """Positions from the least to the most recent. The numbers are nearly dense, so this needs no sort."""
    positions = np.full(recency.max(initial=-1) + 1, -1, np.int32)
    positions[recency] = np.arange(len(recency), dtype=np.int32)
    order = positions[positions >= 0]
    if len(order) != len(recency):
        raise DataLoss("the stored order of use gives two rows the same place")
    return order


def _oldest_first(images: Sequence[_Image]) -> Slots:
    """The wanted rows of all images, numbered in turn. Orders merge by rank from the most recent row."""
    if len(images) == 1 and images[0].wanted.all():
        return _by_recency(images[0].whole["recency"])
    ages = [np.empty(0, np.int32)]
    for image in images:
        age = np.empty(len(image.wanted), np.int32)
        age[_by_recency(image.whole["recency"])[::-1]] = np.arange(len(age), dtype=np.int32)
        ages.append(age[image.wanted])
    return np.argsort(np.concatenate(ages), kind="stable")[::-1].astype(np.int32)
