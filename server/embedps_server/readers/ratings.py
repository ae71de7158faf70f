"""Reads a text table of user, item and rating, such as any of MovieLens's."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from embedps import InvalidArgument, hash_ids
from embedps_server.readers.rating_columns import ROLES, RatingColumns, find_columns

MIN_RATINGS = 10  # so that a tenth can be held out
_HEAD_BYTES = 65_536
_UNIT_SEPARATOR = "\x1f"  # stands in for "::", since Arrow splits on single characters
_NUMBER = r"^[-+]?(\d{1,15}(\.\d*)?|\.\d+|\d{1,15},\d\d?)([eE][-+]?0*\d)?$"


@dataclass(frozen=True)
class Ratings:
    """Columns of equal length: who rated what, how highly, and when if the file says so for all."""

    users: NDArray[np.int64]
    items: NDArray[np.int64]
    scores: NDArray[np.float64]
    times: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: slice | NDArray[np.int64]) -> "Ratings":
        times = None if self.times is None else self.times[chosen]
        return Ratings(self.users[chosen], self.items[chosen], self.scores[chosen], times)

    def split(self, rng: np.random.Generator) -> tuple["Ratings", "Ratings"]:
        """Nine tenths to train on, and a random tenth held out."""
        order, held_out = rng.permutation(len(self)), len(self) // 10
        return self[order[held_out:]], self[order[:held_out]]


def read_ratings(path: Path) -> tuple[Ratings, RatingColumns]:
    """Ids are hashed as text, numbers too. A line that is neither blank nor a rating is an error."""
    try:
        # An id only has to differ from the others, so a byte that is not UTF-8 may stand for itself.
        text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
        head = text[:_HEAD_BYTES]
        if "\0" in head:
            raise InvalidArgument("expected UTF-8 text; unpack it, or save it as UTF-8")
        lines = head.split("\n")
        # A line that is cut short may end in half a cell, which passes for text.
        columns = find_columns(lines[:-1] if len(head) < len(text) and any(lines[:-1]) else lines)
        ratings = _parse(text, columns)
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}") from error
    except (InvalidArgument, pa.ArrowInvalid) as error:
        raise InvalidArgument(f"{path}: {error}") from error
    if len(ratings) < MIN_RATINGS:
        raise InvalidArgument(f"{path}: expected at least {MIN_RATINGS} ratings, found {len(ratings)}")
    return ratings, columns


def _parse(text: str, columns: RatingColumns) -> Ratings:
    (*cells, times), lines = _read_cells(text, columns)
    present = np.array([pc.not_equal(column, "").to_numpy() for column in cells])
    is_rating = present.any(axis=0)
    for role, found in zip(ROLES, present, strict=True):
        if (missing := is_rating & ~found).any():
            raise InvalidArgument(f"line {lines[missing.argmax()]}: the {role} is missing")
    users, items, scores = (column.filter(is_rating) for column in cells)
    odd = pc.index(pc.match_substring_regex(scores, _NUMBER), False).as_py()
    if odd >= 0:
        got = scores[odd].as_py()[:40]
        raise InvalidArgument(f"line {lines[is_rating][odd]}: expected a rating such as 3.5, got {got!r}")
    numbers = pc.replace_substring(scores, ",", ".").cast(pa.float64()).to_numpy()
    return Ratings(
        _ids(users), _ids(items), numbers, None if times is None else _times(times.filter(is_rating))
    )


def _times(texts: Any) -> NDArray[Any] | None:
    """Numbers, or ISO dates."""
    for kind in (pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(kind).to_numpy()
    return None


def _read_cells(text: str, columns: RatingColumns) -> tuple[list[Any], Any]:
    """The three columns and the times, or None, as trimmed text, and the line that each row came from."""
    separator = columns.separator
    if separator == "::":
        text, separator = text.replace("::", _UNIT_SEPARATOR), _UNIT_SEPARATOR
    names = [str(column) for column in range(columns.width)]
    wanted = [names[column] for column in (*columns.positions, columns.time) if column is not None]
    blank_lines: list[int] = []
    ragged: list[Any] = []

    def on_ragged_row(row: Any) -> str:
        if row.text.replace(separator, "").strip():
            ragged.append(row)
            return "error"
        blank_lines.append(row.number)
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader((text + "\n\n").encode()),
            # Arrow knows line numbers only on one thread.
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=columns.skipped_lines, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=columns.quoted and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        got = row.text[:80].replace(separator, columns.separator)
        raise InvalidArgument(
            f"line {row.number}: expected {columns.width} columns, got {row.actual_columns}: {got!r}"
        ) from None
    first = columns.skipped_lines + 1
    lines = np.setdiff1d(np.arange(first, first + len(table) + len(blank_lines)), blank_lines, True)
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    # The newlines added above end the file with an empty row, unless a quote has swallowed them.
    if not len(table) or any(column[-1].as_py() for column in cells):
        raise InvalidArgument(f"line {lines[-1] if len(lines) else first}: a quote is never closed")
    return [*cells, None][:4], lines


def _ids(texts: Any) -> Any:
    distinct = texts.combine_chunks().dictionary_encode()
    # Not Arrow's utf8_normalize: in pyarrow 18 it decomposes, which gives other ids.
    names = pa.array([normalize("NFC", name) for name in distinct.dictionary.to_pylist()], pa.string())
    if pc.all(pc.match_substring_regex(names, r"^-?\d+(\.0+)?$")).as_py():  # integers saved as floats
        names = pc.replace_substring_regex(names, r"\.0+$", "")
    return hash_ids(names)[distinct.indices.to_numpy()]
