"""Exports, a page at a time, while the table goes on changing.

An export lists the ids that were resident when it began. An id that takes a slot later belongs to the
next delta: so none is listed twice, and a copy never holds more rows than the table did.
"""

from collections.abc import Sequence

import numpy as np

from embedps._core.errors import CursorExpired, InvalidArgument
from embedps._core.jit import Ints, Slots
from embedps._core.limits import export_page_bytes
from embedps.v1.shard_pb2 import Scan
from embedps_server.store.rows import row_kernels
from embedps_server.store.table import NO_IDS, Table

# Bounds how long a page of a sparse delta holds the shard.
_SLOTS_PER_PAGE = 1 << 22
_NO_SLOTS: Slots = np.empty(0, np.int32)


def _arrangement(table: Table, process: int) -> int:
    """Changes whenever rows may have changed their slots, which a scan cannot outlive."""
    return process ^ table.packings


def begin(table: Table, since: Sequence[int], process: int) -> Scan:
    table.scans += 1
    scan = Scan(cursor=[table.clock, table.erasures.total], number=table.scans, rows=len(table))
    scan.process = _arrangement(table, process)
    if len(since) == 2:
        scan.position = max(since[1], 0)
    else:
        scan.stage = Scan.ROWS
    return scan


def next_page(
    table: Table, since: Sequence[int], process: int, scan: Scan, ids_only: bool
) -> tuple[Slots, Ints]:
    """The page's slots and erased ids. Advances `scan`."""
    if scan.process != _arrangement(table, process):
        scan.stage = Scan.INTERRUPTED
    _check(table, since, scan)
    if scan.stage == Scan.ERASURES:
        return _NO_SLOTS, _erasures(table, scan)
    if scan.stage != Scan.ROWS:
        return _NO_SLOTS, NO_IDS
    row_bytes = 8 if ids_only else 8 + 4 * table.width
    slots = np.empty(export_page_bytes(table.share.home.shards) // row_bytes, np.int32)
    top = table.directory.top
    start = min(scan.position, top)
    found, scan.position = row_kernels.scan(
        table.directory.entries,
        start,
        min(start + _SLOTS_PER_PAGE, top),
        since[0] if since else 0,
        min(scan.number, table.scans),
        slots,
    )
    if scan.position == top:
        scan.stage = Scan.DONE
    return slots[:found], NO_IDS


def _check(table: Table, since: Sequence[int], scan: Scan) -> None:
    what = f"table {table.spec.name!r}"
    if len(since) not in (0, 2) or len(scan.cursor) != 2:
        raise InvalidArgument(f"{what}: expected cursors of two numbers")
    for clock, erasures in filter(None, (since, scan.cursor)):
        if not (table.oldest_cursor <= clock <= table.clock and 0 <= erasures <= table.erasures.total):
            raise CursorExpired(f"{what} was restored or cleared since; take a full export")
    if scan.stage == Scan.ERASURES and scan.position < table.erasures.oldest:
        raise CursorExpired(f"{what} has lost more rows since than its export_history; take a full export")


def _erasures(table: Table, scan: Scan) -> Ints:
    start = min(scan.position, scan.cursor[1])
    scan.position = stop = min(start + export_page_bytes(table.share.home.shards) // 8, scan.cursor[1])
    if stop == scan.cursor[1]:
        scan.stage, scan.position = Scan.ROWS, 0
    ids = np.unique(table.erasures.read(start, stop))
    slots, _ = table.directory.find(ids)
    gone = slots < 0
    gone[~gone] = table.directory.entries["scans"][slots[~gone]] >= scan.number
    return ids[gone]
