"""The client's retries on a clock, randomness and threads that the test hands in."""

import gc
import threading

import psutil
import pytest

import embedps
from tests.support.skipping import TIMEOUT, SkippingClock, simulated_client
from tests.support.sums import IDS, add, sums, sums_table


def test_a_whole_timeout_passes_without_a_wait_in_one_thread(servers):
    clock = SkippingClock()
    with simulated_client(servers, clock) as client:
        table = sums_table(client)
        lookup = table.lookup(IDS)
        assert clock.pauses == []
        servers.stop_shard(1)
        with pytest.raises(embedps.Unavailable) as raised:
            add(table, 1, lookup)
        assert raised.value.shards == (1,)
        assert clock.pauses[:8] == [0.005, 0.01, 0.02, 0.04, 0.08, 0.1, 0.1, 0.1]
        assert TIMEOUT - 0.1 <= clock.now < TIMEOUT
        assert clock.sleepers == {threading.get_ident()}

        servers.start_shard(1)
        assert (raised.value.retry().applied, sums(table)) == (len(IDS), [1])


def test_new_channels_end_grpcs_own_pauses_and_the_old_ones_go(servers):
    """Those pauses are in real time, of which next to none passes here."""
    with simulated_client(servers, SkippingClock()) as client:
        sums_table(client)
        servers.stop_coordinator()
        with pytest.raises(embedps.Unavailable):
            client.tables()
        servers.start_coordinator()
        assert len(client.tables()) == 1
        gc.collect()
        port = int(servers.address.rpartition(":")[2])
        assert sum(each.raddr[1:] == (port,) for each in psutil.Process().net_connections()) == 1


def test_the_seed_names_the_changes(servers):
    def create_and_drop(seed):
        with simulated_client(servers, SkippingClock(), seed) as client:
            sums_table(client)
            listed = len(client.tables())
            client.drop_table("sums")
        return listed

    # With the same seed they are the same changes, which the coordinator has made already.
    assert [create_and_drop(seed) for seed in (1, 1, 2)] == [1, 0, 1]
