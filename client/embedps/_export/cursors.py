"""Cursors as text, and whether a delta belongs after one."""

import base64
import binascii
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from embedps._core.errors import InvalidArgument

PREFIX = "c1."


class Position(NamedTuple):
    # A hash of the table's name, its cluster and its incarnation.
    owner: tuple[int, ...]
    # Each shard's clock and number of erasures.
    numbers: Sequence[int]

    def text(self) -> str:
        raw = struct.pack(f"<3Q{len(self.numbers)}q", *self.owner, *self.numbers)
        return PREFIX + base64.urlsafe_b64encode(raw).decode()

    def is_past(self, other: "Position") -> bool:
        """On any shard."""
        return any(own > its for own, its in zip(self.numbers, other.numbers, strict=False))


class Chunk(NamedTuple):
    """Which chunk of which export some rows end with, if it is not the last."""

    export: str
    number: int
    # The cursor that the last chunk will have.
    end: str


def position_of(cursor: Any) -> Position | None:
    """None unless it is one of ours."""
    try:
        raw = base64.urlsafe_b64decode(cursor.removeprefix(PREFIX))
        numbers = struct.unpack(f"<3Q{(len(raw) - 24) // 16 * 2}q", raw)
    except (AttributeError, TypeError, ValueError, binascii.Error, struct.error):
        return None
    return Position(numbers[:3], numbers[3:])


def check_belongs(at: str, since: str | None, end: str | None, what: str) -> None:
    """Refuse a delta from `since` to `end` for a copy at `at`. It may overlap the last, or repeat it.

    Files of 0.1.0 do not say where they start.
    """
    here, start, stop = map(position_of, (at, since, end))
    why = None
    if here is None or (since is not None and start is None):
        why = None if since in (None, at) else f"it starts at {since!r:.80}, and the rows are at {at!r:.80}"
    elif any(each is not None and each.owner != here.owner for each in (start, stop)):
        why = "it is of another table"
    elif start is not None and start.is_past(here):
        why = "it starts after the rows' cursor, so an earlier delta is missing"
    elif stop is not None and here.is_past(stop):
        why = "it ends before the rows' cursor, so it would undo later changes"
    if why is not None:
        raise InvalidArgument(f"{what}: the delta does not belong here: {why}; nothing was changed")
