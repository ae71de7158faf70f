"""A table restored under another name."""

import numpy as np
import pytest

import embedps
from tests.replication.groups import settled
from tests.support.cli import psctl_at
from tests.support.servers import Servers

IDS = np.arange(40)


def train(table):
    return table.push_gradient(table.lookup(IDS), np.ones((len(IDS), 2)))


def test_it_leaves_the_original_alone_and_is_a_table_like_any_other():
    with Servers(shards=2, replicas=2) as servers, embedps.connect(servers.address) as client:
        psctl = psctl_at(servers.address)
        other, items = (client.create_table(name, 2, 100, optimizer=embedps.optim.Adam(0.1)) for name in "ai")
        train(items)
        client.checkpoint("then")
        train(items)
        after_two, in_flight = items.get(IDS), items.lookup(IDS)

        psctl("checkpoint", "restore", "then", "--as", "new", expect=2)
        psctl("checkpoint", "restore", "then", "--table", "i", "--as", "../new", expect=2)
        psctl("checkpoint", "restore", "then", "--table", "none", "--as", "new", expect=5)
        for taken in "ai":
            psctl("checkpoint", "restore", "then", "--table", "i", "--as", taken, "--yes", expect=6)
        assert psctl("checkpoint", "restore", "then", "-t", "i", "--as", "new", "--json").json["rows"] == 40
        client.delete_checkpoint("then")
        np.testing.assert_array_equal(items.get(IDS), after_two)
        assert (items.push_gradient(in_flight, np.ones((40, 2))).stale, other.get_keys().size) == (0, 0)

        settled(client)
        assert [digest.replicas for digest in client.verify()] == [2, 2]
        for seat in range(4):
            servers.stop_shard(seat, snapshot=False)
        for seat in range(4):
            servers.start_shard(seat)
        train(new := client.table("new"))
        np.testing.assert_array_equal(new.get(IDS), after_two, "Adam's state came with the rows")
        client.checkpoint("later")
        train(new)
        client.restore("later", "new")
        np.testing.assert_array_equal(new.get(IDS), after_two)


def test_the_files_of_a_table_that_differs_only_in_name_are_refused(tmp_path):
    with Servers(shards=1, checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        for name in "ab":
            client.create_table(name, 2, 100, seed=1)
        client.checkpoint("both")
        first, second = sorted(tmp_path.glob("both/parts-*/table-*"))
        first.write_bytes(second.read_bytes())
        for as_name in (None, "c"):
            with pytest.raises(embedps.DataLoss, match="another table"):
                client.restore("both", "a", as_name=as_name)
        client.drop_table("b")
        with pytest.raises(embedps.DataLoss, match="another table"):
            client.restore("both", "a", as_name="b")
