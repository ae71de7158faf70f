"""A replica moves only to a node that has the memory for it."""

import numpy as np
import pytest

import embedps
from tests.support.machines import Machines, training
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_drain_waits_while_the_only_other_node_is_too_small(tmp_path):
    with Machines(tmp_path, shards=1) as machines:
        machines.up()
        machines.join("a", "127.0.0.2")
        machines.join("b", "127.0.0.3", "--memory-budget=1MiB")
        machines.wait_for("head", "serving at")
        with embedps.connect(machines.address, token="rows", timeout=120) as client:
            client.create_table("sums", 1, 1000, optimizer=embedps.optim.SGD(1.0), initializer="zeros")
            client.create_table("large", 64, 10_000).put(np.arange(10_000), 1.0)
            with training(client):
                machines.psctl("node", "drain", "127.0.0.2", "--wait=0", expect=3)
                wait_until(
                    lambda: "memory budget on 127.0.0.3 is 1,048,576" in machines.psctl("node", "list").stderr
                )
                wait_until(lambda: machines.folders() == {"a": ["shard-0"]}, "the second process to go")
                client.drop_table("large")
                machines.psctl("node", "drain", "127.0.0.2", "--wait=90")
            assert client.status().shards[0].node == "127.0.0.3"
