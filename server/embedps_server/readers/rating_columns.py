"""Where a ratings file keeps its three columns, judged from its first lines."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from embedps import InvalidArgument

# In the order tried: a file with semicolons may have commas in its numbers, and any may have spaces.
SEPARATORS = ("::", "\t", ";", ",", "|", " ")
ROLES = ("user", "item", "rating")
_NAMES = (
    re.compile(r"(user|customer|reviewer|member)s?(id|name)?|uid"),
    re.compile(r"(item|movie|film|product|book|song|track|anime|business)s?(id)?|iid|isbn|asin"),
    re.compile(r"(user|book|movie)?(rating|score|star)s?|overall"),
)
# A first line whose rating is merely bad must not pass for a header.
_COLUMN_NAME = re.compile(r"(?!(na|nan|null|none|inf|infinity)$)([^\W\d]|\\)[\w ()\\-]*", re.IGNORECASE)
_MATRIX_CELL = re.compile(
    r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|(?P<blank>|na|nan|null|none|\?|-)", re.IGNORECASE
)
# A list of ratings has a few more numbers on a line, such as a time, but not many.
_MOST_NUMBER_COLUMNS = 8


@dataclass(frozen=True)
class RatingColumns:
    separator: str
    skipped_lines: int  # the header and anything above it
    width: int
    positions: tuple[int, ...]  # of user, item and rating
    header: tuple[str, ...] = ()

    @property
    def quoted(self) -> bool:
        return self.separator != "::"

    @property
    def time(self) -> int | None:
        """The column that is named like one or, without a header, the fourth of four."""
        if not self.header:
            return 3 if self.width == 4 else None
        others = [at for at in range(self.width) if at not in self.positions]
        return next(
            (at for at in others if re.search("time|date|^ts$", self.header[at], re.IGNORECASE)), None
        )

    def __str__(self) -> str:
        names = [f" ({name[:40]!r})" for name in self.header] or [""] * self.width
        taken = (
            f"column {at + 1}{names[at]} as the {role}"
            for role, at in zip(ROLES, self.positions, strict=True)
        )
        return f"{', '.join(taken)}, of {self.width} columns"


def find_columns(lines: list[str]) -> RatingColumns:
    """Columns are taken by name where a header names them, and are otherwise the first three."""
    rows = [(number, *_split(line)) for number, line in enumerate(lines, 1)]
    rows = [(number, separator, cells) for number, separator, cells in rows if any(cells)]
    if not rows:
        raise InvalidArgument("found no ratings")
    columns = _from_first_rows(rows, lines)
    below = [cells for number, _, cells in rows if number > columns.skipped_lines]
    is_named = bool(_named_columns(columns.header)[2])
    if not is_named and _is_matrix([cells for cells in below if len(cells) == columns.width], columns.width):
        raise InvalidArgument(
            f"these {columns.width} columns look like a matrix with a line per user, but a line must hold "
            "one user, item and rating; if it does, name them 'user', 'item' and 'rating' in a header"
        )
    return columns


def _is_matrix(rows: list[list[str]], width: int) -> bool:
    """Whether all columns after the first hold numbers, and are many or all on one scale."""
    # The first line may be a header of item numbers.
    cells = [[_MATRIX_CELL.fullmatch(cell) for cell in row[1:]] for row in rows[1:]]
    if width <= len(ROLES) or not all(map(all, cells)):
        return False
    if width > _MOST_NUMBER_COLUMNS:
        return True
    sizes = (
        [abs(float(cell[0].replace(",", "."))) for cell in column if cell["blank"] is None]
        for column in zip(*cells, strict=True)
    )
    largest = [max(column) for column in sizes if column]
    return len(largest) >= len(ROLES) and max(largest) <= 2 * min(largest)


def _from_first_rows(rows: list[tuple[int, str, list[str]]], lines: list[str]) -> RatingColumns:
    for number, separator, cells in rows:
        named = _named_columns(cells)
        if len(cells) >= 3 and sum(map(bool, named)) >= 2 and not _holds_data(cells):
            return RatingColumns(
                separator, number, len(cells), _choose_columns(named, cells, number), tuple(cells)
            )
        if len(cells) >= 3 and _holds_data(cells):
            break
    number, separator, cells = rows[0]
    if len(cells) < 3:
        raise InvalidArgument(
            f"line {number}: expected user, item and rating, separated by commas, tabs, semicolons or '::', "
            f"got {lines[number - 1][:80]!r}"
        )
    if _holds_data(cells) or not _COLUMN_NAME.fullmatch(cells[2]):
        return RatingColumns(separator, number - 1, len(cells), (0, 1, 2))
    positions = _choose_columns(_named_columns(cells), cells, number)
    return RatingColumns(separator, number, len(cells), positions, tuple(cells))


def _split(line: str) -> tuple[str, list[str]]:
    for separator in SEPARATORS:
        cells = line.split("::") if separator == "::" else next(csv.reader([line], delimiter=separator))
        if len(cells) >= 3:
            return separator, [cell.strip() for cell in cells]
    return "", [line.strip()]


def _holds_data(cells: list[str]) -> bool:
    return all(cells[:2]) and any(re.fullmatch(r"[-+]?[\d.,]+", cell) for cell in cells[:3])


def _named_columns(cells: Sequence[str]) -> list[list[int]]:
    """For each role, the columns whose names suggest it."""
    names = [re.sub(r"[\W_]", "", cell.partition(":")[0].lower()) for cell in cells]
    return [[column for column, name in enumerate(names) if pattern.fullmatch(name)] for pattern in _NAMES]


def _choose_columns(named: list[list[int]], cells: list[str], line: int) -> tuple[int, ...]:
    # Among user_id and user_name, either identifies the user; two ratings are two different things.
    known = [found[0] if found else None for found in named]
    others = [column for column in range(len(cells)) if column not in known]
    in_order = all(column in (None, position) for position, column in enumerate(known))
    if len(named[2]) < 2 and (in_order or None not in known or len(others) == 1):
        return tuple(others.pop(0) if column is None else column for column in known)
    raise InvalidArgument(
        f"line {line}: cannot tell which of the columns {cells[:12]} to use; "
        "name one each 'user', 'item' and 'rating'"
    )
