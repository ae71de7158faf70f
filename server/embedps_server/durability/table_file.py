"""A table's image as frames."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embedps.v1.storage_pb2 import TableHeader
from embedps_server.durability.frames import CHUNK, MESSAGE, FrameReader, FrameWriter
from embedps_server.store.image import chunks_of, header_of
from embedps_server.store.table import Table

# Told how many more bytes have been moved.
Progress = Callable[[int], None]


def _unwatched(_size: int) -> None:
    pass


def write_table(writer: FrameWriter, table: Table, progress: Progress = _unwatched) -> None:
    writer.append(MESSAGE, header_of(table).SerializeToString())
    for chunk in chunks_of(table):
        writer.append(CHUNK, data=chunk.view(np.uint8))
        progress(chunk.nbytes)


class StoredImage:
    """The next table in a file."""

    def __init__(self, reader: FrameReader, progress: Progress = _unwatched) -> None:
        self._reader, self._progress = reader, progress
        self.header: TableHeader = reader.message(TableHeader)

    def column(self, dtype: DTypeLike, count: int) -> Iterator[NDArray[Any]]:
        while count:
            chunk = self._reader.expect(CHUNK).data.view(dtype)
            count -= len(chunk)
            if count < 0:
                raise self._reader.damaged("a column is longer than its table")
            self._progress(chunk.nbytes)
            yield chunk
