"""Which replicas' processes a catalog needs. The launcher runs just these."""

from typing import NamedTuple

from embedps.v1.storage_pb2 import Catalog, Move
from embedps_server.config import FIRST_EPOCH


def describe_size(shards: int, replicas: int) -> str:
    return f"{shards} shard{'s' * (shards != 1)}" + f" of {replicas} replicas" * (replicas > 1)


class Formation(NamedTuple):
    """The replicas of one epoch. Replica r of shard i has the seat `r * shards + i`."""

    epoch: int
    shards: int
    replicas: int

    @property
    def seats(self) -> int:
        return self.shards * self.replicas


class Lineup(NamedTuple):
    # While the number of replicas changes, it has the greater of the two.
    present: Formation
    # While the number of shards changes. It then becomes `present`, or is never heard of again.
    coming: Formation | None = None
    # A seat of `present` has a second process, on another node.
    move: Move | None = None
    # Whether a scaling is under way, and whether there has ever been one.
    is_scaling: bool = False
    is_scaled: bool = False
    # A folder of a later epoch is none that this catalog knows of.
    last_epoch: int = FIRST_EPOCH


def present_formation(catalog: Catalog) -> Formation:
    return Formation(catalog.latest.epoch or FIRST_EPOCH, catalog.latest.shards, catalog.replicas or 1)


def coming_formation(catalog: Catalog) -> Formation | None:
    scaling = catalog.scaling
    return Formation(scaling.epoch, scaling.after.shards, scaling.after.replicas) if scaling.epoch else None


def lineup_of(catalog: Catalog) -> Lineup:
    present, scaling = present_formation(catalog), catalog.scaling
    # One that is to go may still be the only one in step.
    counts = [present.replicas, *(group.replicas - group.HasField("moving") for group in catalog.groups)]
    if scaling.id and not scaling.epoch:
        counts += [scaling.before.replicas, scaling.after.replicas]
    return Lineup(
        present._replace(replicas=max(counts)),
        coming_formation(catalog),
        catalog.move if catalog.HasField("move") else None,
        bool(scaling.id),
        catalog.HasField("unscaled"),
        max(catalog.last_epoch, present.epoch),
    )
