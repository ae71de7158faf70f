"""Rows to import, from whichever kind of file they are in."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

import embedps
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Floats, Ints
from embedps._core.non_finite import NonFiniteRows
from embedps._wire.precision import check_fits


@dataclass(frozen=True)
class Choices:
    """What the user has said about a file. A reader refuses what does not apply to it."""

    id_column: str | None = None
    embedding_column: str | None = None
    row_numbers: bool = False
    salt: str | None = None

    def refuse(self, path: Path, why: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) not in (None, False):
                raise InvalidArgument(f"--{name.replace('_', '-')} does not apply to {path}: {why}")


@dataclass
class Contents:
    """What a file's header says."""

    rows: int
    # None if it has no rows to tell by.
    value_shape: tuple[int, ...] | None
    # What was taken for each, in the file's own words.
    id_column: str
    embedding_column: str
    # Whether the ids are the rows' numbers.
    is_numbered: bool = False
    # Of an embedps export.
    is_delta: bool = False
    erased: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    since: str | None = None
    cursor: str | None = None


class Source(Protocol):
    contents: Contents

    def batches(self, spec: embedps.TableSpec) -> Iterator[tuple[Ints, Floats]]:
        """Checked against the spec. Any fault raises, naming the file and the row."""


def checked(
    path: Path, spec: embedps.TableSpec, batches: Iterator[tuple[Ints, np.ndarray]]
) -> Iterator[tuple[Ints, Floats]]:
    """For readers that have checked only the file's form."""
    (lowest, highest), non_finite, start = spec._id_range, NonFiniteRows(), 0
    for ids, values in batches:
        if values.shape[1:] != spec.value_shape and values.shape[1:] != (spec._width,):
            raise InvalidArgument(
                f"{path} has rows of shape {values.shape[1:]}, but table {spec.name!r} has {spec.value_shape}"
            )
        if (outside := np.flatnonzero((ids < lowest) | (ids > highest))).size:
            raise InvalidArgument(
                f"{path}, row {start + outside[0]:,} (from 0): table {spec.name!r} takes ids from {lowest} "
                f"to {highest}, got {ids[outside[0]]}"
            )
        with np.errstate(over="ignore"):
            rows = np.ascontiguousarray(values, np.float32).reshape(len(ids), *spec.value_shape)
        non_finite.add(ids, rows)
        start += len(ids)
        # After the first, the file is read on only to name the others.
        if not non_finite.count:
            check_fits(ids, rows, spec, str(path))
            yield ids, rows
    if non_finite.count:
        raise InvalidArgument(f"{path}: {non_finite}")
