"""Beginning and ending a replica's move to another node. `reshaping.reshape` does what lies between."""

from embedps._core.errors import InvalidArgument, Unavailable
from embedps.v1.storage_pb2 import Catalog, Move
from embedps_server.coordinator.epochs import add_groups
from embedps_server.lineup import present_formation


def begin_move(catalog: Catalog, seat: int, node: str) -> None:
    formation = present_formation(catalog)
    if not catalog.durable:
        raise InvalidArgument('with durability "none", a replica cannot move: it has no journal to send')
    if not 0 <= seat < formation.seats:
        raise InvalidArgument(f"expected one of {formation.seats} seats, got {seat}")
    if catalog.HasField("move"):
        raise Unavailable(f"a replica of shard {catalog.move.shard} is still moving")
    replica, shard = divmod(seat, formation.shards)
    add_groups(catalog)
    if catalog.HasField("scaling") or catalog.groups[shard].replicas not in (0, formation.replicas):
        raise Unavailable("the cluster is being scaled")
    catalog.move.CopyFrom(Move(shard=shard, replica=replica, node=node))
    catalog.move.SetInParent()


def end_move(catalog: Catalog, seen: Move) -> None:
    """Only as it was seen: whoever would abandon a move must not forget one that has been done meanwhile."""
    if not catalog.HasField("move") or catalog.move != seen:
        return
    if catalog.groups[seen.shard].HasField("moving"):
        catalog.move.stage = Move.ABANDONED
    else:
        catalog.ClearField("move")
