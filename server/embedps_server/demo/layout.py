"""Where a ratings file keeps its three columns, judged from its first lines."""

import csv
import re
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
_COLUMN_NAME = re.compile(r"(?!(na|nan|null|none|inf|infinity)$)[^\W\d][\w ()-]*", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    skipped_lines: int  # the header and anything above it
    width: int
    columns: tuple[int, ...]  # of user, item and rating

    @property
    def quoted(self) -> bool:
        return self.separator != "::"


def find_layout(lines: list[str]) -> Layout:
    """Columns are taken by name where a header names them, and are otherwise the first three."""
    rows = [(number, *_split(line)) for number, line in enumerate(lines, 1)]
    rows = [(number, separator, cells) for number, separator, cells in rows if any(cells)]
    if not rows:
        raise InvalidArgument("found no ratings")
    for number, separator, cells in rows:
        named = _named_columns(cells)
        if len(cells) >= 3 and sum(map(bool, named)) >= 2 and not _holds_data(cells):
            return Layout(separator, number, len(cells), _choose_columns(named, cells, number))
        if len(cells) >= 3 and _holds_data(cells):
            break
    number, separator, cells = rows[0]
    if len(cells) < 3:
        raise InvalidArgument(
            f"line {number}: expected user, item and rating, separated by commas, tabs, semicolons or '::', "
            f"got {lines[number - 1][:80]!r}"
        )
    if _holds_data(cells) or not _COLUMN_NAME.fullmatch(cells[2]):
        return Layout(separator, number - 1, len(cells), (0, 1, 2))
    return Layout(separator, number, len(cells), _choose_columns(_named_columns(cells), cells, number))


def _split(line: str) -> tuple[str, list[str]]:
    for separator in SEPARATORS:
        cells = line.split("::") if separator == "::" else next(csv.reader([line], delimiter=separator))
        if len(cells) >= 3:
            return separator, [cell.strip() for cell in cells]
    return "", [line.strip()]


def _holds_data(cells: list[str]) -> bool:
    return all(cells[:2]) and any(re.fullmatch(r"[-+]?[\d.,]+", cell) for cell in cells[:3])


def _named_columns(cells: list[str]) -> list[list[int]]:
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
