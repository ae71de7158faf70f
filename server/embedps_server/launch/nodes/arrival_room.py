"""Asks whether a node has room for the replica that is moving there, before it is sent any rows.

That is off the path of the nodes' reports, since a replica may be silent.
"""

import contextlib
from collections.abc import Callable

import grpc

from embedps._core.errors import CapacityExceeded
from embedps._wire.channel import call_metadata, open_channel
from embedps.v1.shard_pb2 import GetStatusRequest, ShardStatus
from embedps.v1.shard_pb2_grpc import ShardStub
from embedps_server.coordinator.scaling.room import check_room
from embedps_server.launch.polling import Polling
from embedps_server.launch.settings import NodeSettings
from embedps_server.launch.site_map import Arrival, EpochPlaces, Place, SiteMap

_ANSWER_SECONDS = 2.0

# None if the replica does not answer.
Ask = Callable[[Place, GetStatusRequest], ShardStatus | None]


def _bytes_of(shard: int, present: EpochPlaces, ask: Ask) -> int | None:
    """Only the primary says."""
    for place in present.places[shard :: present.formation.shards]:
        if status := ask(place, GetStatusRequest()):
            return sum(table.bytes for table in status.tables)
    return None


def lack_of_room(arrival: Arrival, present: EpochPlaces, ask: Ask) -> str | None:
    """Empty if there is room. None until both ends of the move answer."""
    if (status := ask(arrival.place, GetStatusRequest(tables=[0], free_room=True))) is None:
        return None
    # It was let in under an earlier head, and may be the only one in step by now.
    if status.revision:
        return ""
    site, shards = arrival.place.site, present.formation.shards
    if (size := _bytes_of(arrival.seat % shards, present, ask)) is None:
        return None
    try:
        check_room([size] * shards, {arrival.seat: status}, durable=True)
    except CapacityExceeded as error:
        return str(error)
    # A node's replicas have equal budgets, and one more may make each smaller.
    for shard in (seat % shards for seat in present.seats_on(site.identity)):
        if (size := _bytes_of(shard, present, ask) or 0) > status.memory_budget:
            return (
                f"shard {shard} holds about {size:,} bytes, and with one more replica its memory budget on "
                f"{site.host} would be {status.memory_budget:,}"
            )
    return ""


class ArrivalRoom:
    def __init__(self, port: int, node: NodeSettings) -> None:
        self._port, self._node = port, node
        self._site_map: SiteMap | None = None
        self._found: tuple[Arrival, str] | None = None
        self._polling = Polling(self._look)

    def follow(self, site_map: SiteMap) -> None:
        """It looks only while this is called, so call it again."""
        self._site_map = site_map
        # A move that is tried again is looked at again.
        if site_map.arrival is None:
            self._found = None

    def lack(self, arrival: Arrival) -> str | None:
        """As `lack_of_room`, without waiting."""
        found = self._found
        return found[1] if found and found[0] == arrival else None

    def _look(self) -> None:
        site_map, self._site_map = self._site_map, None
        if site_map and (arrival := site_map.arrival) and self.lack(arrival) is None:
            lack = lack_of_room(arrival, site_map.present, self._ask)
            self._found = None if lack is None else (arrival, lack)

    def _ask(self, place: Place, request: GetStatusRequest) -> ShardStatus | None:
        node, address = self._node, place.address(self._port).address
        with (
            open_channel(address, node.ca_file or node.cert_file) as channel,
            contextlib.suppress(grpc.RpcError),
        ):
            status: ShardStatus = ShardStub(channel).GetStatus(
                request, _ANSWER_SECONDS, call_metadata(node.token)
            )
            return status
        return None

    def stop(self) -> None:
        self._polling.stop()
