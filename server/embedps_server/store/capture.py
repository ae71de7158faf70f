"""The images of some tables at one instant, read a little at a time while the tables go on changing."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embedps._core.errors import Unavailable
from embedps._core.jit import Floats, Slots
from embedps_server.store.erasures import ErasureReader
from embedps_server.store.image import ColumnChunk, header_of
from embedps_server.store.index.entries import Entries
from embedps_server.store.rows import row_kernels
from embedps_server.store.slot_reader import Block, SlotReader, Take
from embedps_server.store.table import Table

# Copying this much holds the shard's lock for about a millisecond.
_PIECE_BYTES = 2 << 20
# Tables are read one after another, unless more than this has been set aside.
_PIECES_ASIDE = 4


class Abandoned(Unavailable):
    """The capture's instant can no longer be read."""


class Piece(NamedTuple):
    """Copies, which are the caller's to use without the shard's lock."""

    table: int
    blocks: list[Block]

    def chunks(self) -> Iterator[ColumnChunk]:
        for column in self.blocks[0] if self.blocks else ():
            arrays = [block[column] for block in self.blocks]
            values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            if values.size:
                yield ColumnChunk(self.table, column, values.ravel())


class _Reading(NamedTuple):
    table: int
    reader: SlotReader | ErasureReader
    # Where the reader is listed to be told of changes.
    listed_in: list[Any]


class Capture:
    """Starting one takes no time that grows with the tables. The shard's lock guards every method."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.headers = [header_of(table) for table in tables]
        self.table_bytes = sum(table.bytes for table in tables)
        self._readings = [
            each for position, table in enumerate(tables) for each in _readings(position, table)
        ]
        self._failure = ""
        for reading in self._readings:
            reading.listed_in.append(reading.reader)

    @property
    def bytes_aside(self) -> int:
        """What it holds of rows that have changed since the instant. This alone needs no lock."""
        return sum([reading.reader.bytes_aside for reading in self._readings])

    def next_piece(self) -> Piece | None:
        """None once everything has been read."""
        if failure := self._failure or max(
            (reading.reader.failure for reading in self._readings), default=""
        ):
            raise Abandoned(failure)
        if not self._readings:
            return None
        reading = self._readings[0]
        if self.bytes_aside > _PIECES_ASIDE * _PIECE_BYTES:
            reading = max(self._readings, key=lambda each: each.reader.bytes_aside)
        piece = Piece(reading.table, reading.reader.next_blocks(_PIECE_BYTES))
        if reading.reader.finished:
            self._readings = [each for each in self._readings if each is not reading]
            reading.listed_in.remove(reading.reader)
        return piece

    def close(self, why: str = "the capture is closed") -> None:
        for reading in self._readings:
            reading.listed_in.remove(reading.reader)
        self._readings, self._failure = [], why


def _field(entries: Entries, name: str) -> Take:
    return entries[name].__getitem__


def _stretch_of_rows(rows: Floats, first: int, width: int, slots: Slots) -> Floats:
    out = np.empty((len(slots), width), np.float32)
    row_kernels.gather(rows, first, slots, out)
    return out


def _readings(position: int, table: Table) -> Iterator[_Reading]:
    directory, waiting, erasures = table.directory, table.waiting.directory, table.erasures
    if directory.size:
        columns = {name: _field(directory.entries, name) for name in ("id", "born", "changed")}
        if scores := directory.policy.score_reader():
            columns["score"] = scores
        if directory.ages:
            columns["age"] = directory.ages.reader()
        words, stored = table.share.value_words, table.coding.stored
        values = partial(_stretch_of_rows, table.rows, 0, words)
        columns["values"] = lambda slots: stored(values(slots))
        columns["state"] = partial(_stretch_of_rows, table.rows, words, table.share.state_width)
        yield _Reading(
            position, SlotReader(directory.entries, directory.top, columns, "recency"), directory.readers
        )
    if waiting.size:
        columns = {
            "waiting_id": _field(waiting.entries, "id"),
            "waiting_count": table.waiting.counts.__getitem__,
        }
        reader = SlotReader(waiting.entries, waiting.top, columns, "waiting_recency")
        yield _Reading(position, reader, waiting.readers)
    if erasures.bytes:
        yield _Reading(position, ErasureReader(erasures, "erased"), erasures.readers)
