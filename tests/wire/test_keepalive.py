"""An idle connection that the network has dropped without a word."""

import embedps
from embedps._wire import channel
from tests.support.lossy_proxy import LossyProxy
from tests.support.servers import Servers
from tests.support.sums import IDS, sums, sums_table
from tests.support.waiting import wait_until


def test_keepalives_find_it_before_the_next_call(monkeypatch):
    with Servers(shards=1) as servers, embedps.connect(servers.address, transport="grpc") as client:
        table, nat = sums_table(client), LossyProxy(servers.shard_addresses[0])
        timers = ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")
        options = dict(channel._OPTIONS) | dict.fromkeys(timers, 500)
        monkeypatch.setattr(channel, "_OPTIONS", list(options.items()))
        client._connection.links[0].move_to(nat.address)
        table.put(IDS[:2], 1.0)
        near = nat._sockets[0]
        nat.forget()
        wait_until(lambda: near.fileno() < 0, "the client to give the connection up", timeout=60)
        assert sums(table, IDS[:2]) == [1]
        nat.close()
