"""What the catalog says of one epoch's shards, and where the launcher has put their replicas."""

from collections.abc import Sequence
from typing import Any

from embedps.v1.replication_pb2 import Group
from embedps.v1.storage_pb2 import Catalog, Move
from embedps_server.config import ShardAddress
from embedps_server.lineup import Formation, coming_formation, present_formation
from embedps_server.replication.life import is_arrival
from embedps_server.replication.reshaping import Shape

_NOWHERE = ShardAddress("")


def formations(catalog: Catalog) -> list[Formation]:
    return [each for each in (present_formation(catalog), coming_formation(catalog)) if each is not None]


def _is_present(catalog: Catalog, epoch: int) -> bool:
    return epoch == present_formation(catalog).epoch


def groups_of(catalog: Catalog, epoch: int) -> Any:
    """Empty while its shards lead by themselves, and once the epoch is over."""
    if _is_present(catalog, epoch):
        return catalog.groups
    return catalog.scaling.groups if epoch == catalog.scaling.epoch else ()


def add_groups(catalog: Catalog) -> None:
    """From now on, the present shards have terms."""
    catalog.groups.extend(Group() for _ in range(catalog.latest.shards - len(catalog.groups)))


def has_rows_to_lose(catalog: Catalog, epoch: int) -> bool:
    """Until its sources retire, an heir can copy everything again."""
    return bool(catalog.latest.revision if _is_present(catalog, epoch) else catalog.scaling.retirement)


def _move_of(catalog: Catalog, epoch: int, shard: int) -> Move | None:
    is_moving = catalog.HasField("move") and catalog.move.shard == shard and _is_present(catalog, epoch)
    return catalog.move if is_moving else None


def wanted_shape(catalog: Catalog, epoch: int, shard: int) -> Shape:
    if not _is_present(catalog, epoch):
        return Shape(catalog.scaling.after.replicas)
    replicas, move = present_formation(catalog).replicas, _move_of(catalog, epoch, shard)
    return Shape(replicas + 1, move.replica) if move and move.stage == Move.COPYING else Shape(replicas)


class Addresses:
    """It outlasts a coordinator's time in charge. Any thread may use it."""

    def __init__(self, epoch: int, addresses: Sequence[ShardAddress]) -> None:
        # Each by seat. It is replaced, never edited.
        self._by_epoch = {epoch: tuple(addresses)}
        # Of a move's second process.
        self.arrival = _NOWHERE

    def update(self, epoch: int, addresses: Sequence[ShardAddress]) -> None:
        self._by_epoch = self._by_epoch | {epoch: tuple(addresses)}

    def of(self, catalog: Catalog | None, epoch: int, shards: int, seat: int) -> ShardAddress:
        known, (replica, shard) = self._by_epoch.get(epoch, ()), divmod(seat, shards)
        seated = known[seat] if seat < len(known) else _NOWHERE
        if catalog is None or (move := _move_of(catalog, epoch, shard)) is None:
            return seated
        if move.stage == Move.DONE:
            return self.arrival if replica == move.replica else seated
        return self.arrival if is_arrival(catalog.groups[shard], replica) else seated
