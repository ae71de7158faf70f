"""Which replicas' processes a catalog needs. The launcher runs just these."""

from typing import NamedTuple

from embedps.v1.storage_pb2 import Catalog, Move
from embedps_server.config import FIRST_EPOCH


class Formation(NamedTuple):
    """The replicas of one epoch. Replica r of shard i has the seat `r * shards + i`."""

    epoch: int
    shards: int
    replicas: int

    @property
    def seats(self) -> int:
        return self.shards * self.replicas


class Layout(NamedTuple):
    # While the number of replicas changes, it has the greater of the two.
    present: Formation
    # While the number of shards changes. It then becomes `present`, or is never heard of again.
    coming: Formation | None = None
    # A seat of `present` has a second process, on another node.
    move: Move | None = None


def present_formation(catalog: Catalog) -> Formation:
    return Formation(catalog.latest.epoch or FIRST_EPOCH, catalog.latest.shards, catalog.replicas or 1)


def coming_formation(catalog: Catalog) -> Formation | None:
    scaling = catalog.scaling
    return Formation(scaling.epoch, scaling.after.shards, scaling.after.replicas) if scaling.epoch else None


def layout_of(catalog: Catalog) -> Layout:
    present, scaling = present_formation(catalog), catalog.scaling
    if scaling.id and not scaling.epoch:
        present = present._replace(replicas=max(scaling.before.replicas, scaling.after.replicas))
    return Layout(present, coming_formation(catalog), catalog.move if catalog.HasField("move") else None)
