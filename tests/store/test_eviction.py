import lzma
from random import Random, SystemRandom

import numpy as np
import pytest

from embedps_server.store.state import ShardState
from embedps_server.store.table import Table
from embedps_server.store.table_share import TableShare
from tests.support.placement import unmix64
from tests.support.store import Store


@pytest.mark.parametrize(
    ("trace", "batch", "hits", "evictions"),
    [
        ("web07", 1, 42_245, 31_873),
        ("web07", 256, 18_826, 31_766),
        ("web12", 1, 69_371, 24_236),
        ("web12", 256, 38_078, 24_124),
    ],
)
def test_real_traces_give_the_counts_of_an_exact_lru(test_data, trace, batch, hits, evictions):
    """Product-page requests by headissue GmbH, Jens Wilke, CC BY 4.0. The counts are an OrderedDict's."""
    packed = (test_data / "traces" / f"{trace}.trace.xz").read_bytes()
    keys, store = np.frombuffer(lzma.decompress(packed), ">i4").tolist(), Store(1, capacity=2000)
    for start in range(0, len(keys), batch):
        store.train(list(dict.fromkeys(keys[start : start + batch])))
    assert (store.table.counters.hits, store.table.counters.evictions) == (hits, evictions)


def longest_probe(store):
    """The most buckets that the search for an absent id can visit."""
    last_visited = np.flatnonzero(store.table.directory.index.buckets["passed"] == 0)
    return int(np.diff(last_visited).max())


@pytest.mark.parametrize("admit_after", [1, 2])
def test_a_shard_that_evicts_for_long_neither_grows_nor_probes_further(admit_after):
    store, sizes = Store(4, capacity=5000, admit_after=admit_after), []
    for step in range(1000):
        # Half of the ids come twice, and the others never again.
        store.train(np.arange(step * 1000, (step + 1) * 1000))
        store.train(np.arange(step * 1000, (step + 1) * 1000, 2))
        sizes.append(store.table.bytes)
    assert store.table.counters.evictions > 90 * 5000
    assert max(sizes[300:]) == max(sizes[:300])
    assert longest_probe(store) < 10


def test_memory_is_taken_as_rows_arrive():
    store = Store(64, capacity=10**9)
    assert store.table.bytes < 1000
    store.train(range(10_000))
    assert 10_000 * 256 < store.table.bytes <= 10_000 * (256 + 64)


def test_a_forgotten_sighting_never_admits_an_id_early():
    store = Store(1, capacity=1000, admit_after=2)
    for start in range(0, 200_000, 1000):
        store.train(np.arange(start, start + 1000))
    assert len(store.table) == 0
    store.train([0, 199_999])
    assert store.order() == [199_999]


def test_ids_that_share_their_bucket_and_tag_keep_their_own_rows():
    store = Store(1, capacity=100)
    # The last bucket, so that they also spill over the table's end.
    ids = [unmix64(number << 40 | 0xFFFFFFFF) for number in range(300)]
    for start in range(0, 300, 20):
        store.put(ids[start : start + 20], range(start + 1, start + 21))
        resident = range(max(start - 80, 0), start + 20)
        assert store.read(ids).tolist() == [[i + 1 if i in resident else 0] for i in range(300)]
    assert store.table.directory.index.buckets["passed"][-1] > 50
    assert store.erase(ids) == 100
    assert not store.table.directory.index.buckets["passed"].any()


def test_ids_chosen_to_collide_do_not_in_a_shard_whose_seed_they_do_not_know():
    ids = [unmix64(number << 32 | 12345) for number in range(2000)]
    homes = [ShardState.empty(1, 0, 1, 0, SystemRandom()).home for _ in range(2)]
    assert homes[0].hash_seed != homes[1].hash_seed
    store = Store(1, capacity=len(ids))
    store.table = Table(TableShare(store.table.info, ShardState.empty(1, 0, 1, 0, Random(0)).home))
    store.train(ids)
    assert longest_probe(store) < 10
