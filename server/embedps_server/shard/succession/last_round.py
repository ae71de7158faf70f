"""What an heir takes from sources that have retired, while calls wait."""

import itertools
from collections.abc import Generator
from typing import Any

import numpy as np

from embedps._core.errors import Unavailable
from embedps._core.jit import Ints
from embedps.v1.scaling_pb2 import BequeathRequest, Bequest, Inheritance
from embedps.v1.storage_pb2 import Heritage, StoredSession
from embedps_server.shard.succession.heir_log import HeirLog
from embedps_server.shard.succession.row_copier import RowCopier
from embedps_server.shard.succession.sources import Copying, Sources
from embedps_server.store.index.entries import ABSENT
from embedps_server.store.succession import bequest, columns
from embedps_server.store.succession.columns import Columns, Types
from embedps_server.store.succession.merging import least_recent_first, worth_most
from embedps_server.store.table import NO_IDS, Table


class LastRound:
    def __init__(self, log: HeirLog, sources: Sources, copier: RowCopier) -> None:
        self._log, self._sources, self._copier = log, sources, copier
        heritage = Heritage(scaling=sources.order.scaling, retirement=sources.order.retirement)
        self._seal = Inheritance(step=Inheritance.SEAL, heritage=heritage)

    def steps(self) -> Copying:
        for table in self._log.state.tables.values():
            yield from self._copier.make_last_pass(table)
            yield from self._take_order(table)
            if table.waiting.limit:
                yield from self._take_waiting(table)
        yield from self._take_sessions()
        yield from self._take_totals()
        self._log.write(self._seal)

    def _census(self, table: Table, part: Any, types: Types) -> Generator[Unavailable | None, None, Columns]:
        by_source: list[list[Columns]] = []
        for source in self._sources.of(table.share):
            by_source.append([])
            page = Bequest()
            while not page.is_last:
                page, data = yield from self._sources.ask(
                    source, part, table=table.info.incarnation, position=page.position
                )
                by_source[-1].append(columns.from_bytes({**types, **columns.RANK}, page.count, data))
        return least_recent_first(types, by_source)

    def _take_order(self, table: Table) -> Copying:
        types = columns.order_types(table.share)
        everything = yield from self._census(table, BequeathRequest.ORDER, types)
        order = worth_most(everything, table.capacity)
        dropped = len(everything["id"]) - len(order["id"])
        self._seal.totals[table.info.incarnation].counters.evictions += dropped
        self._seal.heritage.dropped += dropped
        with self._log.locked():
            gone, missing = _differences(table, order["id"])
        yield from self._copier.erase(table, gone)
        yield from self._copier.fetch(table, missing)
        yield from self._log.write_columns(Inheritance.ORDER, table, types, order)

    def _take_waiting(self, table: Table) -> Copying:
        waiting = yield from self._census(table, BequeathRequest.WAITING, columns.WAITING)
        latest = columns.picked(waiting, np.s_[-table.waiting.limit :])
        yield from self._log.write_columns(Inheritance.WAITING, table, columns.WAITING, latest)

    def _take_sessions(self) -> Copying:
        by_source: list[list[StoredSession]] = []
        for source in range(self._sources.count):
            by_source.append([])
            page = Bequest()
            while not page.is_last:
                page, _ = yield from self._sources.ask(
                    source, BequeathRequest.SESSIONS, position=page.position
                )
                by_source[-1].extend(page.sessions)
                if floors := page.retired_sessions:
                    self._log.write(Inheritance(step=Inheritance.SESSIONS, retired_sessions=floors))
        # Each source's most recent come last, so that they stay if there are too many.
        ranks = list(itertools.zip_longest(*map(reversed, by_source)))
        record, size = Inheritance(step=Inheritance.SESSIONS), 0
        for session in (each for rank in reversed(ranks) for each in rank if each is not None):
            if size >= bequest.PAGE_BYTES:
                self._log.write(record)
                record, size = Inheritance(step=Inheritance.SESSIONS), 0
            record.sessions.append(session)
            size += session.ByteSize()
        self._log.write(record)

    def _take_totals(self) -> Copying:
        home = self._log.state.home
        for source in range(self._sources.count):
            page, _ = yield from self._sources.ask(source, BequeathRequest.TOTALS)
            for key in self._log.state.tables:
                ours, theirs = self._seal.totals[key], page.totals[key]
                # Above every fence and cursor that was given out.
                ours.clock = max(ours.clock, theirs.clock + 1)
                ours.sheltered += theirs.sheltered
                if source % home.shards == home.index:
                    for field, count in theirs.counters.ListFields():
                        setattr(ours.counters, field.name, getattr(ours.counters, field.name) + count)


def _differences(table: Table, wanted: Ints) -> tuple[Ints, Ints]:
    """The ids that it has beyond those, and those that it lacks."""
    _, slots, absent = table.find(wanted)
    missing = wanted[slots < 0] if absent else NO_IDS
    if len(table) == len(wanted) - absent:
        return NO_IDS, missing
    entries = table.directory.entries[: table.directory.top]
    # With one more, which ABSENT reaches.
    is_unwanted = np.append(entries["place"] != ABSENT, False)
    is_unwanted[slots] = False
    return entries["id"][np.flatnonzero(is_unwanted)], missing
