"""The rows of a Parquet file or a folder of parts, checked against a table's spec, a batch at a time."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import embedps
from embedps._ids import as_ids
from embedps._jit import Floats, Ints, Mask
from embedps._parquet import read_erased, read_header

from ..cluster.errors import invalid
from .parquet_columns import choose_columns, is_list, range_indexes, unwrapped

_BATCH_NUMBERS = 1 << 20
_MOST_BATCH_ROWS = 1 << 15
# Beside these, the Parquet files in a folder are not simply its rows.
_NOT_PLAIN = {
    "_temporary": "is still being written, or its job failed",
    "_delta_log": "is a Delta Lake table, whose files include outdated rows",
}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        try:
            # Without a buffer size a whole row group is read at once, and pandas makes huge ones.
            parquet = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            raise invalid(f"{path} is not a Parquet file, or is cut short: {error}") from None
        try:
            yield parquet
        except embedps.Error:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise embedps.DataLoss(f"{path} is damaged: {error}") from None


def header_of(path: Path) -> dict[str, Any] | None:
    """What an embedps export says about itself; None for other Parquet."""
    with _opened(path) as parquet:
        return read_header(parquet, path)


def _parts(folder: Path) -> Iterator[Path]:
    """As Spark reads a folder: partitions too, but no name that starts with a dot or an underscore."""
    for name in sorted(os.listdir(folder)):
        if name in _NOT_PLAIN:
            raise invalid(f"{folder} has a folder {name}, so it {_NOT_PLAIN[name]}")
        if not name.startswith((".", "_")):
            yield from _parts(folder / name) if (folder / name).is_dir() else [folder / name]


class Source:
    """The constructor reads the footers only. Any fault raises, naming the file and the row."""

    def __init__(
        self, path: Path, spec: embedps.TableSpec, id_column: str | None, embedding_column: str | None
    ) -> None:
        self._spec = spec
        self._files: list[Path] = []
        self.rows, self.is_delta, self.erased = 0, False, np.empty(0, np.int64)
        files = list(_parts(path)) if path.is_dir() else [path]
        if not files:
            raise invalid(f"{path} has no Parquet files")
        for file in files:
            with _opened(file) as parquet:
                if header := read_header(parquet, file):
                    self._take_header(file, header, alone=len(files) == 1)
                # An empty part's columns may have no types.
                if parquet.metadata.num_rows:
                    id_column, embedding_column = choose_columns(
                        parquet.schema_arrow, str(file), id_column, embedding_column
                    )
                    self._files.append(file)
                    self.rows += parquet.metadata.num_rows
        self.id_column, self.embedding_column = id_column or "id", embedding_column or "embedding"

    def _take_header(self, file: Path, header: dict[str, Any], alone: bool) -> None:
        shape, spec = tuple(header["value_shape"]), self._spec
        if shape and shape != spec.value_shape:
            raise invalid(f"{file} has rows of shape {shape}, but table {spec.name!r} has {spec.value_shape}")
        self.is_delta, erased = not header["full"], read_erased(file, header)
        if (self.is_delta or len(erased)) and not alone:
            raise invalid(f"{file} is a delta, so order matters: import the files one by one, oldest first")
        # An id that the table cannot have needs no erasing.
        self.erased = erased[~self._outside(erased)]

    def _outside(self, ids: Ints) -> Mask:
        lowest, highest = self._spec._id_range
        return (ids < lowest) | (ids > highest)

    def batches(self) -> Iterator[tuple[Ints, Floats]]:
        size = min(_BATCH_NUMBERS // self._spec._width, _MOST_BATCH_ROWS)
        for file in self._files:
            with _opened(file) as parquet:
                index = range_indexes(parquet.schema_arrow).get(self.id_column)
                if index is not None and len(index) != parquet.metadata.num_rows:
                    raise invalid(f"{file}: its pandas index {self.id_column!r} was saved for other rows")
                columns = [self.embedding_column, *([self.id_column] if index is None else [])]
                start = 0
                for batch in parquet.iter_batches(size, columns=columns, use_threads=False):
                    stop = start + len(batch)
                    ids = batch[self.id_column] if index is None else pa.array(index[start:stop], pa.int64())
                    yield self._checked(file, start, ids, batch[self.embedding_column])
                    start = stop
                if start != parquet.metadata.num_rows:
                    raise ValueError(f"expected {parquet.metadata.num_rows:,} rows, found {start:,}")

    def _checked(self, file: Path, start: int, id_array: Any, rows: Any) -> tuple[Ints, Floats]:
        spec, count, column = self._spec, len(id_array), repr(self.embedding_column)

        def refuse(faulty: Any, what: str, values: Any = None) -> None:
            """`faulty` has equally many flags for each row."""
            if (faulty := np.asarray(faulty)).any():
                first = int(faulty.argmax())
                row = start + first // (len(faulty) // count)
                got = "" if values is None else f", got {values[first]}"
                raise invalid(f"{file}, row {row:,} (from 0): {what}{got}; nothing was changed")

        refuse(id_array.is_null(), f"a null in column {self.id_column!r}")
        ids = as_ids(id_array.to_numpy(zero_copy_only=False))
        lowest, highest = spec._id_range
        refuse(self._outside(ids), f"table {spec.name!r} takes ids from {lowest} to {highest}", ids)
        rows = unwrapped(rows)
        nested = is_list(rows.type.value_type)
        for length in spec.value_shape if nested else [math.prod(spec.value_shape)]:
            if not is_list(rows.type):
                break
            refuse(rows.is_null(), f"a null in column {column}")
            lengths = rows.value_lengths().to_numpy()
            refuse(lengths != length, f"table {spec.name!r} needs lists of {length} in {column}", lengths)
            rows = rows.flatten()
        if is_list(rows.type) or len(rows) != count * spec._width:
            raise invalid(f"{file}: the lists in {column} are not nested as rows of {spec.value_shape} are")
        refuse(rows.is_null(), f"a null or NaN in column {column}")
        numbers = rows.to_numpy()
        with np.errstate(over="ignore"):
            values = numbers.astype(np.float32, copy=False)
        refuse(~np.isfinite(values), f"expected numbers that are finite as float32 in {column}", numbers)
        return ids, values.reshape(count, *spec.value_shape)
