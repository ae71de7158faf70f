"""One rank's push is refused for a freeze while the other's shard is silent. Threads play the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np

import embedps
from embedps.torch._pushes import Pushes
from tests.support.servers import Servers
from tests.support.sums import DIM, IDS, sums, sums_table


def finish_together(pushes):
    """The class of each rank's error."""
    barrier, numbers = threading.Barrier(len(pushes), timeout=60), [None] * len(pushes)

    def gather(rank, number):
        numbers[rank] = number
        barrier.wait()
        gathered = list(numbers)
        barrier.wait()
        return gathered

    with ThreadPoolExecutor(len(pushes)) as threads:
        steps = [
            threads.submit(own.finish, SimpleNamespace(gather=partial(gather, rank)))
            for rank, own in enumerate(pushes)
        ]
        return [type(step.exception()) for step in steps]


def test_a_frozen_table_is_not_trained_for_a_push_that_never_arrived():
    with Servers(shards=2) as servers, ExitStack() as stack:
        admin = sums_table(stack.enter_context(embedps.connect(servers.address)))
        pushes = [Pushes(), Pushes()]
        for own, ids in zip(pushes, np.split(IDS, 2), strict=True):
            table = stack.enter_context(embedps.connect(servers.address, timeout=1)).table("sums")
            own.add([table], [table.lookup(ids).gradient(-np.ones((len(ids), DIM)))._terms], [1.0], True)
        admin.alter(trainable=False)
        servers.stop_shard(1)
        assert finish_together(pushes) == [embedps.Unavailable] * 2
        servers.start_shard(1)
        outcomes = (finish_together(pushes) for _ in range(100))
        assert (
            next(each for each in outcomes if embedps.Unavailable not in each)
            == [embedps.InvalidArgument] * 2
        )
        assert sums(admin) == [0]
