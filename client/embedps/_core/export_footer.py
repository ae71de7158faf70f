"""What an export file holds besides its rows.

The footer's key `embedps` holds JSON: see docs/formats.md.
Erased ids are no rows, and too many for a footer, so they lie as little-endian int64 between the leading
magic bytes and the first row group, where Parquet readers never look; `erased` has their count and checksum.
"""

import json
import os
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from embedps._core.errors import DataLoss, InvalidArgument

FORMAT_VERSION = 2
# By dtype. A file has the oldest version that can hold it.
VERSIONS = {"float32": 1, "float16": 2, "int8": 2}
FOOTER_KEY = b"embedps"
_ERASED_OFFSET = len(b"PAR1")


def read_header(parquet: Any, path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The JSON in the footer of an open `ParquetFile`, or None if another program wrote the file."""
    text = (parquet.metadata.metadata or {}).get(FOOTER_KEY)
    if text is None:
        return None
    header = json.loads(text)
    if header["version"] > FORMAT_VERSION:
        raise InvalidArgument(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"{FORMAT_VERSION}; upgrade embedps"
        )
    return header


def read_erased(path: str | os.PathLike[str], header: dict[str, Any]) -> NDArray[np.int64]:
    """The erased ids of the file that has this header."""
    count = min(header["erased"]["count"], os.path.getsize(path) // 8)
    erased = np.fromfile(path, "<i8", count, offset=_ERASED_OFFSET)
    if xxhash.xxh3_64_hexdigest(erased.data) != header["erased"]["xxh3_64"]:
        raise DataLoss(f"{path}: its erased ids are damaged, or another program rewrote the file")
    return erased
