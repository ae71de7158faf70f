"""Reads a text table of user, item and rating, such as any of MovieLens's."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embedps import InvalidArgument, hash_ids

from .layout import ROLES, Layout, find_layout
from .ratings import Ratings

MIN_RATINGS = 10  # so that a tenth can be held out
_HEAD_BYTES = 65_536
_UNIT_SEPARATOR = "\x1f"  # stands in for "::", since Arrow splits on single characters
_NUMBER = r"^[-+]?(\d{1,15}(\.\d*)?|\.\d+|\d{1,15},\d\d?)([eE][-+]?0*\d)?$"


def read_ratings(path: Path) -> Ratings:
    """Ids are hashed as text, numbers too. A line that is neither blank nor a rating is an error."""
    try:
        ratings = _parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path}: expected UTF-8 text; unpack it, or save it as UTF-8") from error
    except (InvalidArgument, pa.ArrowInvalid) as error:
        raise InvalidArgument(f"{path}: {error}") from error
    if len(ratings) < MIN_RATINGS:
        raise InvalidArgument(f"{path}: expected at least {MIN_RATINGS} ratings, found {len(ratings)}")
    return ratings


def _parse(text: str) -> Ratings:
    layout = find_layout(text[:_HEAD_BYTES].split("\n"))
    cells, lines = _read_cells(text, layout)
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
    return Ratings(_ids(users), _ids(items), numbers)


def _read_cells(text: str, layout: Layout) -> tuple[list[Any], Any]:
    """The three columns as trimmed text, and the line that each row came from."""
    separator = layout.separator
    if separator == "::":
        text, separator = text.replace("::", _UNIT_SEPARATOR), _UNIT_SEPARATOR
    names = [str(column) for column in range(layout.width)]
    wanted = [names[column] for column in layout.columns]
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
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=layout.skipped_lines, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=layout.quoted and '"',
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
        got = row.text[:80].replace(separator, layout.separator)
        raise InvalidArgument(
            f"line {row.number}: expected {layout.width} columns, got {row.actual_columns}: {got!r}"
        ) from None
    first = layout.skipped_lines + 1
    lines = np.setdiff1d(np.arange(first, first + len(table) + len(blank_lines)), blank_lines, True)
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    # The newlines added above end the file with an empty row, unless a quote has swallowed them.
    if not len(table) or any(column[-1].as_py() for column in cells):
        raise InvalidArgument(f"line {lines[-1] if len(lines) else first}: a quote is never closed")
    return cells, lines


def _ids(texts: Any) -> Any:
    distinct = texts.combine_chunks().dictionary_encode()
    names = pc.utf8_normalize(distinct.dictionary, "NFC")
    if pc.all(pc.match_substring_regex(names, r"^-?\d+(\.0+)?$")).as_py():  # integers saved as floats
        names = pc.replace_substring_regex(names, r"\.0+$", "")
    return hash_ids(names)[distinct.indices.to_numpy()]
