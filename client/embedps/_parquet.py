"""The export file: Parquet with the columns `id` (int64) and `embedding` (fixed-size list of float32).

The footer's key `embedps` holds JSON: version, value_shape, default, full, continues, cursor, erased.
Erased ids are no rows, and too many for a footer, so they lie as little-endian int64 between the leading
magic bytes and the first row group, where Parquet readers never look; `erased` has their count and checksum.
"""

import itertools
import json
import math
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ._errors import DataLoss, Error, InvalidArgument
from ._ids import as_ids
from ._jit import Floats, Ints

if TYPE_CHECKING:
    from ._rows import Rows

FORMAT_VERSION = 1
_KEY = b"embedps"
_ERASED_OFFSET = len(b"PAR1")
_ROW_GROUP_BYTES = 16 << 20
_BATCH_ROWS = 16_384


def write_export(path: str | os.PathLike[str], chunks: Iterable["Rows"]) -> None:
    """Write the chunks of one export, erasures first. `path` changes only once all is on disk."""
    target = Path(path)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
        # Arrow's own kind of file, whose position the Parquet writer sees moved by the erased ids.
        with pa.OSFile(str(partial), "wb") as file:
            _write(file, chunks)
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename != str(partial):
            raise
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        partial.unlink(missing_ok=True)


def _write(file: Any, chunks: Iterable["Rows"]) -> None:
    chunks = iter(chunks)
    chunk = next(chunks, None)
    if chunk is None:
        raise InvalidArgument("an export has at least one chunk, got none")
    shape, width = chunk.value_shape, math.prod(chunk.value_shape)
    header = {"version": FORMAT_VERSION, "value_shape": shape, "default": chunk.default_value}
    header |= {"full": chunk.full, "continues": chunk.continues}
    schema = pa.schema([("id", pa.int64(), False), ("embedding", pa.list_(pa.float32(), width), False)])
    group_rows = max(1, _ROW_GROUP_BYTES // (8 + 4 * width))
    checksum, erased, has_rows, cursor = xxhash.xxh3_64(), 0, False, None
    # Trained floats neither repeat nor compress.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": ["id"]}
    with pq.ParquetWriter(
        file, schema, data_page_version="1.0", write_page_checksum=True, **options
    ) as writer:
        for rows in itertools.chain([chunk], chunks):
            if rows.value_shape != shape:
                raise InvalidArgument(f"expected chunks with rows of shape {shape}, got {rows.value_shape}")
            if len(rows.erased):
                if has_rows:
                    raise InvalidArgument("expected an export's erasures before its rows, got some after")
                raw = rows.erased.astype("<i8", copy=False).data
                file.write(raw)
                checksum.update(raw)
                erased += len(rows.erased)
            for start in range(0, len(rows.ids), group_rows):
                ids, values = rows.ids[start : start + group_rows], rows.values[start : start + group_rows]
                embeddings = pa.FixedSizeListArray.from_arrays(values.reshape(-1), width)
                writer.write_table(pa.table([ids, embeddings], schema=schema), row_group_size=group_rows)
                has_rows = True
            cursor = rows.cursor
        header |= {"cursor": cursor, "erased": {"count": erased, "xxh3_64": checksum.hexdigest()}}
        writer.add_key_value_metadata({_KEY: json.dumps(header)})


def read_export(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of the `Rows` that the file holds."""
    with open(path, "rb") as file:
        try:
            parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
            header = read_header(parquet, path)
            if header is None:
                ids, values = _read_rows(parquet, path)
                return {"ids": ids, "values": values}
            ids, values = _read_rows(parquet, path, math.prod(header["value_shape"]))
            return {
                "ids": ids,
                "values": values.reshape(len(ids), *header["value_shape"]),
                "erased": read_erased(path, header),
                **{name: header[name] for name in ("default", "full", "continues", "cursor")},
            }
        except (Error, MemoryError):
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise DataLoss(f"{path} is damaged, or is not a Parquet file: {error}") from error


def read_header(parquet: Any, path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The JSON in the footer of an open `ParquetFile`, or None if another program wrote the file."""
    text = (parquet.metadata.metadata or {}).get(_KEY)
    if text is None:
        return None
    header = json.loads(text)
    if header["version"] > FORMAT_VERSION:
        raise InvalidArgument(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"{FORMAT_VERSION}; upgrade embedps"
        )
    return header


def read_erased(path: str | os.PathLike[str], header: dict[str, Any]) -> Ints:
    """The erased ids of the file that has this header."""
    count = min(header["erased"]["count"], os.path.getsize(path) // 8)
    erased = np.fromfile(path, "<i8", count, offset=_ERASED_OFFSET)
    if xxhash.xxh3_64_hexdigest(erased.data) != header["erased"]["xxh3_64"]:
        raise DataLoss(f"{path}: its erased ids are damaged, or another program rewrote the file")
    return erased


def _read_rows(parquet: Any, path: str | os.PathLike[str], width: int | None = None) -> tuple[Ints, Floats]:
    schema = parquet.schema_arrow
    if not {"id", "embedding"} <= set(schema.names):
        raise InvalidArgument(f"{path}: expected the columns 'id' and 'embedding', got {schema.names}")
    list_type = schema.field("embedding").type
    if not pa.types.is_floating(getattr(list_type, "value_type", pa.null())):
        raise InvalidArgument(f"{path}: expected lists of floats in 'embedding', got {list_type}")
    ids = np.empty(parquet.metadata.num_rows, np.int64)
    values = None if width is None else np.empty((len(ids), width), np.float32)
    start = 0
    for batch in parquet.iter_batches(_BATCH_ROWS, columns=["id", "embedding"], use_threads=False):
        embeddings, stop = batch["embedding"], start + len(batch)
        flat = embeddings.flatten()
        if batch["id"].null_count or embeddings.null_count or flat.null_count:
            raise InvalidArgument(f"{path}: found nulls in rows {start} to {stop}")
        lengths = embeddings.value_lengths().to_numpy()
        if values is None:
            values = np.empty((len(ids), lengths[0]), np.float32)
        if (odd := np.flatnonzero(lengths != values.shape[1])).size:
            raise InvalidArgument(
                f"{path}: expected {values.shape[1]} numbers in row {start + odd[0]}, got {lengths[odd[0]]}"
            )
        ids[start:stop] = as_ids(batch["id"].to_numpy(zero_copy_only=False), f"{path}: id")
        values[start:stop] = flat.to_numpy().reshape(len(batch), values.shape[1])
        start = stop
    if start != len(ids):
        raise DataLoss(f"{path} is damaged: expected {len(ids)} rows, found {start}")
    return ids, np.empty(0, np.float32) if values is None else values
