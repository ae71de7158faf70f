"""Rows that go while the new shards copy."""

import numpy as np
import pytest

import embedps
from embedps_server.shard.succession.row_copier import RowCopier
from embedps_server.shard.succession.source import Source
from embedps_server.store.succession import bequest
from tests.support.scaling import scale
from tests.support.servers import Servers


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(bequest, "PAGE_BYTES", 400)


def test_tables_that_evict_more_than_they_remember_while_they_are_copied_leave_nothing_to_fetch(monkeypatch):
    arrivals, fetched = list(np.arange(10_000, 12_000).reshape(-1, 10)), []
    write, fetch = RowCopier._write, RowCopier.fetch

    def train_and_write(copier, *page):
        if arrivals and not copier._sources.order.is_final:
            ids = arrivals.pop()
            for table in tables:
                table.lookup(ids)
        write(copier, *page)

    def count_and_fetch(copier, table, ids):
        fetched.append(len(ids))
        return fetch(copier, table, ids)

    monkeypatch.setattr(RowCopier, "_write", train_and_write)
    monkeypatch.setattr(RowCopier, "fetch", count_and_fetch)
    with Servers(shards=2) as servers, embedps.connect(servers.address) as client:
        capacities = {"copied first": 400, "copied slowly": 4000}
        tables = [client.create_table(n, 1, capacity=c, export_history=400) for n, c in capacities.items()]
        for table in tables:
            for ids in np.arange(5000).reshape(-1, 200):
                table.lookup(ids)

        assert scale(servers, shards=1).rows == 4400

        assert not arrivals
        assert set(fetched) == {0}


def test_an_id_that_went_and_came_back_just_before_the_switch_stays(monkeypatch):
    retire = Source.retire

    def change_and_retire(source, request):
        first.erase([1])
        first.put([1], [[7.0]])
        second.put(range(1000), np.ones((1000, 1)))
        retire(source, request)

    monkeypatch.setattr(Source, "retire", change_and_retire)
    with Servers(shards=1) as servers, embedps.connect(servers.address) as client:
        first, second = (client.create_table(name, 1, capacity=5000) for name in ("first", "second"))
        first.lookup([1])

        assert scale(servers, shards=2).rows == 1001

        assert first.get([1], insert=False).tolist() == [[7.0]]
