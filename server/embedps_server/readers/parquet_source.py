"""The rows of a Parquet file or a folder of them, checked against a table's spec, a batch at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

import embedps
from embedps._core import packed_rows
from embedps._core.errors import InvalidArgument
from embedps._core.export_footer import read_erased, read_header
from embedps._core.jit import Floats, Ints
from embedps._core.parquet import Batch, batches, opened
from embedps_server.readers.parquet_columns import choose_columns, is_spark_vector, range_indexes
from embedps_server.readers.sources import Choices, Contents, checked

_SPARK_DENSE = 1
# Beside these, the Parquet files in a folder are not simply its rows.
_NOT_PLAIN = {
    "_temporary": "is still being written, or its job failed",
    "_delta_log": "is a Delta Lake table, whose files include outdated rows",
}


def header_of(path: Path) -> dict[str, Any] | None:
    """What an embedps export says about itself; None for other Parquet."""
    with opened(path, not_parquet=InvalidArgument) as parquet:
        return read_header(parquet, path)


def _files_in(folder: Path) -> Iterator[Path]:
    """As Spark reads a folder: partitions too, but no name that starts with a dot or an underscore."""
    for name in sorted(os.listdir(folder)):
        if name in _NOT_PLAIN:
            raise InvalidArgument(f"{folder} has a folder {name}, so it {_NOT_PLAIN[name]}")
        if not name.startswith((".", "_")):
            yield from _files_in(folder / name) if (folder / name).is_dir() else [folder / name]


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


class ParquetSource:
    """The constructor reads the footers, and one batch for the rows' shape."""

    def __init__(self, path: Path, choices: Choices) -> None:
        choices.refuse(path, "Parquet has a column of integer ids", "row_numbers", "salt")
        id_column, embedding_column = choices.id_column, choices.embedding_column
        # Each that has rows, with its header if it is an export.
        self._files: list[tuple[Path, dict[str, Any] | None]] = []
        self._shapes: dict[Path, tuple[int, ...]] = {}
        self.contents = contents = Contents(0, None, id_column or "id", embedding_column or "embedding")
        files = list(_files_in(path)) if path.is_dir() else [path]
        if not files:
            raise InvalidArgument(f"{path} has no Parquet files")
        for file in files:
            with opened(file, not_parquet=InvalidArgument) as parquet:
                if header := read_header(parquet, file):
                    self._take_header(file, header, alone=len(files) == 1)
                if _is_narrow(header):
                    choices.refuse(file, "it is an export in a narrow dtype", "id_column", "embedding_column")
                # An empty file's columns may have no types.
                elif parquet.metadata.num_rows:
                    id_column, embedding_column = choose_columns(
                        parquet.schema_arrow, str(file), id_column, embedding_column
                    )
                    contents.id_column, contents.embedding_column = id_column, embedding_column
                    contents.value_shape = contents.value_shape or self._first_shape(parquet, file)
                if parquet.metadata.num_rows:
                    self._files.append((file, header))
                    contents.rows += parquet.metadata.num_rows

    def _take_header(self, file: Path, header: dict[str, Any], alone: bool) -> None:
        contents = self.contents
        if shape := tuple(header["value_shape"]):
            self._shapes[file], contents.value_shape = shape, contents.value_shape or shape
        contents.is_delta, contents.erased = not header["full"], read_erased(file, header)
        if (contents.is_delta or len(contents.erased)) and not alone:
            raise InvalidArgument(
                f"{file} is a delta, so order matters: import the files one by one, oldest first"
            )
        # A last chunk has the cursor, and nothing says that the others came first.
        if alone and not header["continues"]:
            contents.since, contents.cursor = header.get("since"), header["cursor"]

    def _first_shape(self, parquet: Any, file: Path) -> tuple[int, ...]:
        column = self.contents.embedding_column
        return self._with_lists(next(batches(parquet, file, [column]))).first_shape(column)

    def _with_lists(self, batch: Batch) -> Batch:
        column = self.contents.embedding_column
        if is_spark_vector(batch.columns[column].type):
            batch.columns[column] = _dense_values(batch, column)
        return batch

    def batches(self, spec: embedps.TableSpec) -> Iterator[tuple[Ints, Floats]]:
        for file, shape in self._shapes.items():
            if shape != spec.value_shape:
                raise InvalidArgument(
                    f"{file} has rows of shape {shape}, but table {spec.name!r} has {spec.value_shape}"
                )
        for file, header in self._files:
            with opened(file, not_parquet=InvalidArgument) as parquet:
                read = (
                    _widened(parquet, file, spec, header)
                    if _is_narrow(header)
                    else self._read(parquet, file, spec)
                )
                yield from checked(file, spec, read)

    def _read(self, parquet: Any, file: Path, spec: embedps.TableSpec) -> Iterator[tuple[Ints, Floats]]:
        id_column, embedding_column = self.contents.id_column, self.contents.embedding_column
        index = range_indexes(parquet.schema_arrow).get(id_column)
        if index is not None and len(index) != parquet.metadata.num_rows:
            raise InvalidArgument(f"{file}: its pandas index {id_column!r} was saved for other rows")
        for batch in batches(parquet, file, [embedding_column, *([id_column] if index is None else [])]):
            if index is not None:
                batch.columns[id_column] = pa.array(index[batch.start : batch.stop], pa.int64())
            ids, like = self._with_lists(batch).ids(id_column), f"table {spec.name!r}"
            yield ids, batch.rows(embedding_column, spec.value_shape, like)


def _is_narrow(header: dict[str, Any] | None) -> bool:
    return header is not None and header.get("dtype", "float32") != "float32"


def _widened(parquet: Any, file: Path, spec: embedps.TableSpec, header: Any) -> Iterator[tuple[Ints, Floats]]:
    width, dtype = spec._width, header["dtype"]
    for batch in batches(parquet, file, parquet.schema_arrow.names):
        yield batch.ids("id"), packed_rows.unpack(batch.packed(width, dtype), width, dtype)


def _dense_values(batch: Batch, column: str) -> Any:
    """A sparse vector has `values` too, but they are only those that are not zero."""
    kinds, *_, values = batch.columns[column].flatten()
    sparse = kinds.fill_null(_SPARK_DENSE).to_numpy() != _SPARK_DENSE
    batch.refuse(sparse, f"a sparse vector in column {column!r}; Spark's vector_to_array makes it a list")
    return values
