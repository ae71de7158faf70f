"""A matrix among a file's arrays, and its ids. In doubt about either, the user is asked."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import embedps
from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_ids
from embedps._core.jit import Floats, Ints
from embedps_server.readers.arrays import READERS, Array, naming
from embedps_server.readers.parquet_columns import listed
from embedps_server.readers.sources import Choices, Contents, checked

_BATCH_NUMBERS, _MOST_BATCH_ROWS = 1 << 20, 1 << 15
_ID_NAMES = ("id", "ids", "keys", "words")


class ArraySource:
    def __init__(self, path: Path, choices: Choices) -> None:
        with naming(path):
            arrays = READERS[path.suffix.lower()](path)
        matrix = _choose_matrix(path, arrays, choices.embedding_column)
        self._path, self._matrix, self._salt = path, arrays[matrix], choices.salt or ""
        rows, *shape = self._matrix.shape
        name = _choose_ids(path, arrays, rows, choices)
        self._ids = None if name is None else arrays[name]
        if self._ids is None or self._ids.kind not in "US":
            choices.refuse(path, "its ids are not text", "salt")
        self.contents = Contents(rows, tuple(shape), name or "row number", matrix, is_numbered=name is None)

    def batches(self, spec: embedps.TableSpec) -> Iterator[tuple[Ints, Floats]]:
        return checked(self._path, spec, self._read())

    def _read(self) -> Iterator[tuple[Ints, Any]]:
        rows, *shape = self._matrix.shape
        step = min(max(_BATCH_NUMBERS // max(math.prod(shape), 1), 1), _MOST_BATCH_ROWS)
        numbers = (np.arange(start, min(start + step, rows)) for start in range(0, rows, step))
        with naming(self._path):
            for ids, values in zip(
                self._ids.pieces(step) if self._ids else numbers, self._matrix.pieces(step), strict=True
            ):
                ids = ids.reshape(-1)
                yield embedps.hash_ids(ids, self._salt) if ids.dtype.kind in "US" else as_ids(ids), values


def _named(path: Path, arrays: dict[str, Array], name: str) -> Array:
    if name not in arrays:
        raise InvalidArgument(f"{path} has no array {name!r}, only {listed(arrays)}")
    if arrays[name].kind == "O":
        raise InvalidArgument(
            f"{path}: {name!r} holds Python objects, which could run code; save it with a dtype"
        )
    return arrays[name]


def _choose_matrix(path: Path, arrays: dict[str, Array], name: str | None) -> str:
    found = [key for key, each in arrays.items() if each.kind == "f" and len(each.shape) > 1]
    if name is None and len(found) != 1 and len(arrays) != 1:
        cause = (
            f"{listed(found)} are all matrices"
            if found
            else f"none of {listed(arrays)} is a matrix of floats"
        )
        raise InvalidArgument(f"{path}: cannot tell which array has the rows: {cause}; name it with --tensor")
    name = name if name is not None else (found or list(arrays))[0]
    array = _named(path, arrays, name)
    if array.kind not in "fiu" or len(array.shape) < 2:
        raise InvalidArgument(f"{path}: expected a matrix of numbers in {name!r}, got shape {array.shape}")
    return name


def _could_be_ids(name: str, array: Array, rows: int) -> bool:
    is_named_so = name.lower().endswith(_ID_NAMES)
    return array.shape in ((rows,), (rows, 1)) and (array.kind in "iuUSO" or is_named_so)


def _choose_ids(path: Path, arrays: dict[str, Array], rows: int, choices: Choices) -> str | None:
    """None for the rows' numbers."""
    if choices.row_numbers:
        choices.refuse(path, "--row-numbers says that it has no ids", "id_column")
        return None
    name = choices.id_column
    if name is None:
        named = [key for key in arrays if key.lower() in _ID_NAMES]
        alike = [key for key, each in arrays.items() if _could_be_ids(key, each, rows)]
        if not named and not alike:
            return None
        if len(named) != 1:
            raise InvalidArgument(
                f"{path}: cannot tell whether the ids are in {listed(named or alike)}; "
                "name them with --id-column, or pass --row-numbers"
            )
        (name,) = named
    array = _named(path, arrays, name)
    if array.shape not in ((rows,), (rows, 1)) or array.kind not in "iuUS":
        raise InvalidArgument(f"{path}: expected an integer or a word for each of {rows:,} rows in {name!r}")
    return name
