"""Where the replicas that a catalog needs run, and on which ports. It does no I/O."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from embedps._core.errors import DataLoss
from embedps.v1.storage_pb2 import Move
from embedps_server.config import FIRST_EPOCH, ShardAddress
from embedps_server.launch.posts import Post, seat_name
from embedps_server.launch.sites import Site
from embedps_server.launch.sizes import Size, are_among
from embedps_server.lineup import Formation, Lineup, describe_size
from embedps_server.machine.addresses import LOOPBACK, join_address


@dataclass(frozen=True)
class Place:
    site: Site
    # As `Post.offset`. No two places of a cluster have the same.
    offset: int

    def address(self, port: int) -> ShardAddress:
        site, port = self.site, port + self.offset
        return ShardAddress(
            join_address(site.host, port), join_address(LOOPBACK, port) if site.on_loopback else ""
        )


@dataclass(frozen=True)
class EpochPlaces:
    """Where the replicas of one epoch run."""

    formation: Formation
    # By seat. Those beyond have no place yet.
    places: tuple[Place, ...] = ()

    @property
    def size(self) -> Size:
        return self.formation.shards, self.formation.replicas

    @property
    def sites(self) -> list[Site]:
        return [place.site for place in self.places]

    @property
    def is_placed(self) -> bool:
        return len(self.places) == self.formation.seats

    def seat_of(self, move: Move) -> int:
        return move.replica * self.formation.shards + move.shard

    def seats_on(self, identity: str) -> list[int]:
        return [seat for seat, site in enumerate(self.sites) if site.identity == identity]

    def name_of(self, seat: int) -> str:
        return seat_name(seat, self.formation.shards, self.formation.epoch)

    def names(self) -> list[str]:
        return [*map(self.name_of, range(self.formation.seats))]

    def addresses(self, port: int) -> tuple[ShardAddress, ...]:
        return tuple(place.address(port) for place in self.places)


@dataclass(frozen=True)
class Arrival:
    """The second process of a move."""

    seat: int
    place: Place


@dataclass(frozen=True)
class KnownNode:
    site: Site
    is_drained: bool = False
    # If it was removed while it ran: its `NodeReport.start`. Started again, it is a new node.
    removed_start: int = 0


@dataclass(frozen=True)
class SiteMap:
    """A place is stored before the coordinator hears of it, so no catalog names an epoch that is not here."""

    present: EpochPlaces
    coming: EpochPlaces | None = None
    arrival: Arrival | None = None
    # Whether a shard has had a second replica in this epoch: the catalog then knows which folders are good.
    has_had_replicas: bool = False
    # Once the cluster has been scaled, all that it has had.
    sizes: tuple[Size, ...] = ()
    # Those that have joined.
    nodes: tuple[KnownNode, ...] = ()
    # Whether one has been removed, so that --nodes may be too many to wait for.
    has_shrunk: bool = False

    @property
    def epochs(self) -> list[EpochPlaces]:
        return [self.present, self.coming] if self.coming else [self.present]

    @property
    def heals(self) -> bool:
        return self.has_had_replicas or self.present.formation.replicas > 1

    def offsets(self) -> set[int]:
        offsets = {place.offset for epoch in self.epochs for place in epoch.places}
        return offsets | {self.arrival.place.offset} if self.arrival else offsets

    def posts(self) -> Iterator[tuple[Site, Post]]:
        """An epoch's replicas divide a machine's memory among themselves, since the other one will go."""
        for epoch in self.epochs:
            hosts = Counter(site.host for site in epoch.sites)
            for seat, place in enumerate(epoch.places):
                post = self._post(epoch, seat, place, hosts[place.site.host])
                yield place.site, replace(post, is_coming=epoch is self.coming)
        if arrival := self.arrival:
            beside = sum(site.host == arrival.place.site.host for site in self.present.sites)
            post = self._post(self.present, arrival.seat, arrival.place, beside + 1)
            # A single replica would lead by itself, while it is still empty.
            yield arrival.place.site, replace(post, replicas=max(post.replicas, 2))

    def _post(self, epoch: EpochPlaces, seat: int, place: Place, neighbours: int) -> Post:
        number, shards, replicas = epoch.formation
        heals = self.heals if epoch is self.present else replicas > 1
        return Post(number, shards, seat, place.offset, replicas, neighbours, heals, is_coming=True)

    def _resized(self, formation: Formation) -> EpochPlaces:
        for epoch in self.epochs:
            if (epoch.formation.epoch, epoch.formation.shards) == (formation.epoch, formation.shards):
                return EpochPlaces(formation, epoch.places[: formation.seats])
        return EpochPlaces(formation)

    def following(self, lineup: Lineup) -> "SiteMap":
        """Without the places that `lineup` has no use for. New seats have none yet."""
        present = self._resized(lineup.present)
        is_same_epoch = present.formation.epoch == self.present.formation.epoch
        sizes = {*self.sizes, self.present.size, present.size} if lineup.is_scaled else self.sizes
        return replace(
            self,
            present=present,
            coming=self._resized(lineup.coming) if lineup.coming else None,
            arrival=self.arrival if lineup.move and is_same_epoch else None,
            has_had_replicas=(is_same_epoch and self.heals) or lineup.move is not None,
            sizes=tuple(sorted(sizes)),
        )

    def without_catalog(self, epochs: Collection[int], asked: Size) -> "SiteMap":
        """Going by the folders that have rows, which are of these epochs, or else by the head's numbers."""
        if len(epochs) > 1:
            raise DataLoss(
                "there is no catalog, and the shards' folders are of epochs "
                f"{', '.join(map(str, sorted(epochs)))}: their names end in -epoch-N, or in nothing for 1. "
                "Bring the catalog back, or move away all but those of one epoch: the latest for which "
                "psctl scale had finished. Then start with its numbers"
            )
        if not epochs or self.present.formation.epoch in epochs:
            return self
        (number,) = epochs
        is_coming = self.coming is not None and self.coming.formation.epoch == number
        formation = self.coming.formation if self.coming and is_coming else Formation(number, *asked)
        return self.following(Lineup(formation, is_scaled=bool(self.sizes)))

    def check_is_not_ahead_of(self, lineup: Lineup) -> None:
        if (epoch := self.present.formation.epoch) > lineup.present.epoch:
            raise DataLoss(
                "the catalog is an old copy, from before the cluster was scaled to "
                f"{describe_size(*self.present.size)}. Put the latest back, or take this one away and run "
                "psctl catalog rebuild. To go back to it, move away placement.json and the folders of "
                f"epoch {epoch}"
            )

    def formation_for(self, replicas: int) -> Formation:
        """What a coordinator starts with. Until a cluster is scaled, --replicas can raise the number."""
        return self.present.formation if self.sizes else self.present.formation._replace(replicas=replicas)


def site_map_at_start(stored: SiteMap | None, shards: int, replicas: int) -> SiteMap:
    """For a head that is given these numbers. Its catalog has the last word."""
    if stored and are_among(stored.sizes, shards, replicas):
        return stored
    if stored is None or all(epoch.formation.shards != shards for epoch in stored.epochs):
        return SiteMap(EpochPlaces(Formation(FIRST_EPOCH, shards, replicas)))
    formation = stored.present.formation
    raised = formation._replace(replicas=max(replicas, formation.replicas))
    return replace(stored, present=EpochPlaces(raised, stored.present.places))
