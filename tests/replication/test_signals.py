"""Replicas as the processes of a real Ray cluster."""

import os
import signal

import pytest

import embedps
from embedps_server import LocalCluster
from tests.durability import chaos
from tests.replication.groups import settled
from tests.support.clients import TRANSPORTS
from tests.support.freezing import freeze
from tests.support.sums import IDS, add, sums, sums_table

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def doomed():
    with LocalCluster(shards=1, replicas=2) as cluster:
        yield cluster


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_call_that_waits_on_a_frozen_primary_goes_to_the_next(doomed, transport):
    # With this timeout, an attempt would by itself wait for longer than the test may run.
    with embedps.connect(doomed.address, transport=transport, timeout=10_000) as client:
        add(table := sums_table(client, transport), 1)
        settled(client)
        lookup, pid = table.lookup(IDS), client.status().shards[0].pid
        freeze(pid)
        try:
            add(table, 10, lookup)
        finally:
            os.kill(pid, signal.SIGCONT)
        settled(client)
        assert (sums(table), len(client.verify())) == ([11], 1)


def test_a_little_chaos(doomed):
    counts = chaos.run(doomed.address, faults=6)
    assert (counts["trainer errors"], counts["wrong rows"], counts["runs with Adam that differ"]) == (0, 0, 0)
    assert counts["replicas verified"] == 2
