"""The export file: Parquet with the columns `id` (int64) and `embedding` (fixed-size list of float32).

Narrow rows have the columns that `packed_rows.parts` names. `_core/export_footer.py` has the rest.
"""

import itertools
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from embedps._core import packed_rows
from embedps._core.errors import DataLoss, InvalidArgument
from embedps._core.export_footer import FOOTER_KEY, VERSIONS, read_erased, read_header
from embedps._core.files import drafted
from embedps._core.jit import Ints
from embedps._core.parquet import batches, has_fractions, item_type, opened
from embedps._export.row_map import RowMap


class Exported(Protocol):
    """What a file keeps of `Rows`."""

    erased: Ints
    full: bool
    continues: bool
    cursor: str | None
    since: str | None
    _chunk: Any
    _map: RowMap

    @property
    def default_value(self) -> float: ...


def write_export(path: str | os.PathLike[str], chunks: Iterable[Exported]) -> None:
    """Write the chunks of one export, erasures first. `path` changes only once all is on disk."""
    # Arrow's own kind of file, whose position the Parquet writer sees moved by the erased ids.
    with drafted(Path(path)) as draft, pa.OSFile(str(draft), "wb") as file:
        _write(file, chunks)


def _write(file: Any, chunks: Iterable[Exported]) -> None:
    chunks = iter(chunks)
    chunk = next(chunks, None)
    if chunk is None:
        raise InvalidArgument("an export has at least one chunk, got none")
    shape, width, dtype = chunk._map.shape, chunk._map.width, chunk._map.dtype
    header = {
        "version": VERSIONS[dtype],
        "value_shape": shape,
        "default": chunk.default_value,
        "dtype": dtype,
    }
    header |= {"full": chunk.full, "continues": chunk.continues, "since": chunk.since}
    empty = _columns(np.empty(0, np.int64), packed_rows.empty(0, width, dtype), width, dtype)
    schema = pa.schema([(name, column.type, False) for name, column in empty.items()])
    checksum, erased, has_rows, cursor = xxhash.xxh3_64(), 0, False, None
    # Trained floats neither repeat nor compress.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": ["id"]}
    with pq.ParquetWriter(
        file, schema, data_page_version="1.0", write_page_checksum=True, **options
    ) as writer:
        for rows in itertools.chain([chunk], chunks):
            if (form := (rows._map.shape, rows._map.dtype)) != (shape, dtype):
                raise InvalidArgument(f"expected chunks with rows of shape {shape} in {dtype}, got {form}")
            if len(rows.erased):
                if has_rows:
                    raise InvalidArgument("expected an export's erasures before its rows, got some after")
                raw = rows.erased.astype("<i8", copy=False).data
                file.write(raw)
                checksum.update(raw)
                erased += len(rows.erased)
            for ids, packed in rows._map.packed_pieces():
                writer.write_table(pa.table(_columns(ids, packed, width, dtype), schema=schema), len(ids))
                has_rows = True
            cursor = rows.cursor
        # Only a chunk that is saved by itself needs its number.
        header |= {"chunk": chunk._chunk if rows is chunk else None}
        header |= {"cursor": cursor, "erased": {"count": erased, "xxh3_64": checksum.hexdigest()}}
        writer.add_key_value_metadata({FOOTER_KEY: json.dumps(header)})


def _columns(ids: Ints, packed: packed_rows.Packed, width: int, dtype: str) -> dict[str, Any]:
    columns = {"id": pa.array(ids)}
    for name, part in packed_rows.parts(np.ascontiguousarray(packed), width, dtype).items():
        flat = part.ravel()
        if name == "codes":
            # Parquet would keep each number of a list of bytes in four.
            columns[name] = pa.Array.from_buffers(pa.binary(width), len(ids), [None, pa.py_buffer(flat)])
        else:
            columns[name] = (
                pa.FixedSizeListArray.from_arrays(flat, width) if part.ndim > 1 else pa.array(flat)
            )
    return columns


def read_export(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of `Rows._of`."""
    with opened(path, not_parquet=DataLoss) as parquet:
        header = read_header(parquet, path)
        if header is None:
            return {"rows": _read_rows(parquet, path, None)}
        shape, dtype = tuple(header["value_shape"]), header.get("dtype", "float32")
        return {
            "rows": _read_rows(parquet, path, shape)
            if dtype == "float32"
            else _read_narrow(parquet, path, shape, dtype),
            "erased": read_erased(path, header),
            **{name: header[name] for name in ("default", "full", "continues", "cursor")},
            **{name: header.get(name) for name in ("since", "chunk")},
        }


def _read_narrow(parquet: Any, path: str | os.PathLike[str], shape: tuple[int, ...], dtype: str) -> RowMap:
    ids = np.empty(parquet.metadata.num_rows, np.int64)
    packed = packed_rows.empty(len(ids), math.prod(shape), dtype)
    for batch in batches(parquet, path, parquet.schema_arrow.names):
        ids[batch.start : batch.stop] = batch.ids("id")
        packed[batch.start : batch.stop] = batch.packed(math.prod(shape), dtype)
    return RowMap(ids, packed, shape, dtype)


def _read_rows(parquet: Any, path: str | os.PathLike[str], shape: tuple[int, ...] | None) -> RowMap:
    schema = parquet.schema_arrow
    if not {"id", "embedding"} <= set(schema.names):
        raise InvalidArgument(f"{path}: expected the columns 'id' and 'embedding', got {schema.names}")
    if not has_fractions(item_type(kind := schema.field("embedding").type)):
        raise InvalidArgument(f"{path}: expected lists of floats in 'embedding', got {kind}")
    ids = np.empty(parquet.metadata.num_rows, np.int64)
    values = np.empty((len(ids), *(shape or ())), np.float32)
    like = "the first row" if shape is None else "the footer"
    for batch in batches(parquet, path, ["id", "embedding"]):
        if shape is None:
            shape = batch.first_shape("embedding")
            values = np.empty((len(ids), *shape), np.float32)
        ids[batch.start : batch.stop] = batch.ids("id")
        values[batch.start : batch.stop] = batch.rows("embedding", shape, like)
    return RowMap(ids, values.reshape(len(ids), math.prod(values.shape[1:])), values.shape[1:])
