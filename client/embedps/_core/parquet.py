"""Ids and rows from anyone's Parquet file, a small batch at a time. A fault names the file and the row."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from embedps._core import packed_rows
from embedps._core.arrow import check_field, decoded, is_list
from embedps._core.errors import DataLoss, Error, InvalidArgument
from embedps._core.ids import as_ids

_BATCH_NUMBERS = 1 << 20
_MOST_BATCH_ROWS = 1 << 15


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], not_parquet: type[Error]) -> Iterator[pq.ParquetFile]:
    """What goes wrong with reading it inside the block is `DataLoss`."""
    with open(path, "rb") as file:
        try:
            # Without a buffer size a whole row group is read at once, and pandas makes huge ones.
            parquet = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            raise not_parquet(f"{path} is not a Parquet file, or is cut short: {error}") from None
        try:
            yield parquet
        except (Error, MemoryError):
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise DataLoss(f"{path} is damaged: {error}") from error


def item_type(kind: pa.DataType) -> pa.DataType | None:
    """What a column of lists or tensors, nested or not, holds; None for any other column."""
    kind = getattr(kind, "storage_type", kind)
    return (item_type(kind.value_type) or kind.value_type) if is_list(kind) else None


def has_fractions(kind: pa.DataType | None) -> bool:
    return kind is not None and (pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0))


@dataclass(frozen=True)
class Batch:
    path: str | os.PathLike[str]
    # The batch's rows among the file's.
    start: int
    stop: int
    columns: dict[str, Any]

    def refuse(self, faulty: Any, what: str, values: Any = None) -> None:
        """Raise if any flag is set. `faulty` has equally many for each row, as `values` has."""
        if (faulty := np.ravel(faulty)).any():
            first = int(faulty.argmax())
            row = self.start + first // (len(faulty) // (self.stop - self.start))
            got = "" if values is None else f", got {np.ravel(values)[first]}"
            raise InvalidArgument(f"{self.path}, row {row:,} (from 0): {what}{got}")

    def ids(self, column: str) -> NDArray[np.int64]:
        return as_ids(self._plain(self.columns[column], column), f"{self.path}, column {column!r}")

    def first_shape(self, column: str) -> tuple[int, ...]:
        """The shape of the first row."""
        items, shape = self._plain(self.columns[column], column), []
        while is_list(items.type) and len(items):
            items = decoded(items[:1].flatten(), f"{self.path}, column {column!r}")
            shape.append(len(items))
        return tuple(shape)

    def rows(self, column: str, shape: tuple[int, ...], like: str) -> NDArray[np.float32]:
        """The lists, flat or nested to `shape`, which is that of `like`. NaN and infinity pass."""
        count, width, kind = self.stop - self.start, math.prod(shape), self.columns[column].type
        items = self._plain(self.columns[column], column)
        if isinstance(kind, pa.FixedShapeTensorType) and shape == (math.prod(kind.shape),):
            lengths = self.first_shape(column)
        else:
            lengths = shape if item_type(items.type.value_type) else (width,)
        for length in lengths:
            if not is_list(items.type):
                break
            found = items.value_lengths().to_numpy()
            self.refuse(found != length, f"expected lists of {length} in {column!r}, as {like} has", found)
            items = self._plain(items.flatten(), column)
        if is_list(items.type) or len(items) != count * width:
            raise InvalidArgument(
                f"{self.path}: the lists in {column!r} are not nested as rows of {shape} are"
            )
        numbers = (items.cast(pa.float64()) if pa.types.is_decimal(items.type) else items).to_numpy()
        with np.errstate(over="ignore"):
            rows: NDArray[np.float32] = numbers.astype(np.float32, copy=False)
        if numbers.dtype == np.float64:
            too_large = np.isinf(rows) & np.isfinite(numbers)
            self.refuse(too_large, f"expected numbers that fit in float32 in {column!r}", numbers)
        return rows.reshape(count, *shape)

    def packed(self, width: int, dtype: str) -> packed_rows.Packed:
        """The rows of an export in a narrow dtype."""
        packed = packed_rows.empty(self.stop - self.start, width, dtype)
        for name, part in packed_rows.parts(packed, width, dtype).items():
            column = self._plain(self.columns[name], name)
            if name == "codes":
                flat = np.frombuffer(column.buffers()[1], np.uint8, part.size, column.offset * width)
            else:
                flat = (column.flatten() if part.ndim > 1 else column).to_numpy()
            part[:] = flat.reshape(part.shape)
        return packed

    def _plain(self, array: Any, column: str) -> Any:
        array = decoded(array, f"{self.path}, column {column!r}")
        if array.null_count:
            self.refuse(array.is_null(), f"a null in column {column!r}; fill or drop nulls first")
        return array


def batches(parquet: pq.ParquetFile, path: str | os.PathLike[str], columns: list[str]) -> Iterator[Batch]:
    for name in columns:
        check_field(parquet.schema_arrow.field(name), f"{path}, column {name!r}")
    size = min(max(_BATCH_NUMBERS // _numbers_per_row(parquet, columns), 1), _MOST_BATCH_ROWS)
    start = 0
    # pyarrow 18 fails on a file without row groups.
    reads = parquet.iter_batches(size, columns=columns, use_threads=False) if parquet.num_row_groups else ()
    for read in reads:
        yield Batch(path, start, start + len(read), {name: read[name] for name in columns})
        start += len(read)
    if start != parquet.metadata.num_rows:
        raise DataLoss(f"{path} is damaged: expected {parquet.metadata.num_rows:,} rows, found {start:,}")


def _numbers_per_row(parquet: pq.ParquetFile, columns: list[str]) -> int:
    """By the footer, since most lists have no length in their type."""
    inside = tuple(f"{name}." for name in columns)
    leaves = [leaf for leaf, column in enumerate(parquet.schema) if column.path.startswith(inside)]
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    widths = (group.column(leaf).num_values // max(group.num_rows, 1) for group in groups for leaf in leaves)
    return max([1, *widths])
