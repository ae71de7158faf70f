"""Polls every replica of one epoch."""

import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from embedps._core.errors import Error
from embedps.v1.control_pb2 import Change
from embedps.v1.replication_pb2 import Group, PollRequest
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import ShardAddress
from embedps_server.coordinator.epochs import Addresses, formations, groups_of, has_rows_to_lose
from embedps_server.coordinator.grpc_shards import GrpcShards
from embedps_server.coordinator.ledger import Ledger
from embedps_server.lineup import Formation, present_formation
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Pause, Steps
from embedps_server.replication import election
from embedps_server.replication.election import Sighting
from embedps_server.replication.life import started_as

# With `election.MISSES`, a closed port means death after a third of a second, and silence after three.
_POLL_SECONDS, _ANSWER_SECONDS = 0.15, 0.9
_NO_GROUP, _UNSEEN = Group(), Sighting()


class View(NamedTuple):
    """One shard, by one version of the catalog. The lists are by replica."""

    shard: int
    group: Group
    addresses: list[ShardAddress]
    sightings: list[Sighting]
    has_rows: bool

    @property
    def is_served(self) -> bool:
        return election.is_served(self.group, self.sightings)

    @property
    def eligible(self) -> list[int]:
        return election.eligible(self.group, self.sightings, self.has_rows)

    @property
    def is_stranded(self) -> bool:
        """Whether only the return of a replica, or an operator, can give it a primary."""
        return all(each.answer is not None or each.is_down for each in self.sightings) and not self.eligible


class Watchers:
    """A worker for each replica, so that a silent one holds up no other."""

    def __init__(
        self,
        formation: Formation,
        min_replicas: int,
        ledger: Ledger,
        addresses: Addresses,
        calls: GrpcShards,
        machine: Machine,
    ) -> None:
        self.epoch, self.count, self._first_replicas = formation
        self._min_replicas, self._ledger = min_replicas, ledger
        self._addresses, self._calls = addresses, calls
        self._threads = [machine.threads.apart() for _ in range(self.count)]
        # Called with the shard after each poll.
        self.after_poll: Callable[[int], None] = lambda _shard: None
        # By seat, the address that was polled and what came of it. Only its own worker writes each.
        self._seen: dict[int, tuple[str, Sighting]] = {}
        # The seats that have a worker. It stays while the seat is empty.
        self._lock, self._watched = threading.Lock(), set[int]()
        self.is_stopped = False

    @property
    def has_terms(self) -> bool:
        """Whether the catalog names the primaries. Otherwise each shard's only replica leads by itself."""
        catalog = self._ledger.catalog
        return self._first_replicas > 1 if catalog is None else bool(groups_of(catalog, self.epoch))

    def _group(self, catalog: Catalog | None, shard: int) -> Group:
        groups = () if catalog is None else groups_of(catalog, self.epoch)
        return groups[shard] if groups else _NO_GROUP

    def _seats_of(self, catalog: Catalog | None, shard: int) -> range:
        if not (replicas := self._group(catalog, shard).replicas):
            named = (each.replicas for each in formations(catalog or Catalog()) if each.epoch == self.epoch)
            replicas = self._first_replicas if catalog is None else next(named, 1)
        return range(shard, replicas * self.count, self.count)

    def seats(self) -> list[int]:
        catalog = self._ledger.catalog
        return sorted(seat for shard in range(self.count) for seat in self._seats_of(catalog, shard))

    def view(self, shard: int, catalog: Catalog | None = None) -> View:
        catalog, addresses, sightings = catalog or self._ledger.catalog, [], []
        for seat in self._seats_of(catalog, shard):
            addresses.append(self._addresses.of(catalog, self.epoch, self.count, seat))
            polled, sighting = self._seen.get(seat, ("", _UNSEEN))
            sightings.append(sighting if polled == addresses[-1].address else _UNSEEN)
        has_rows = catalog is not None and has_rows_to_lose(catalog, self.epoch)
        return View(shard, self._group(catalog, shard), addresses, sightings, has_rows)

    def follow(self) -> None:
        """After a change of the catalog."""
        if self.has_terms:
            with self._lock:
                new = sorted(set(self.seats()) - self._watched)
                self._watched.update(new)
            for seat in new:
                self._threads[seat % self.count].start("poller", self._watch(seat))
            self._wake()

    def stop(self) -> None:
        self.is_stopped = True
        self._wake()

    def _wake(self) -> None:
        for threads in self._threads:
            threads.wake()

    def _watch(self, seat: int) -> Steps:
        replica, shard = divmod(seat, self.count)
        told: Group | None = None

        def has_news() -> bool:
            return self.is_stopped or self._group(self._ledger.catalog, shard) != told

        while True:
            is_empty = told is not None and 0 < told.replicas <= replica
            yield Pause(has_news, None if is_empty else _POLL_SECONDS)
            if self.is_stopped or (catalog := self._ledger.catalog) is None:
                return
            view = self.view(shard, catalog)
            told = view.group
            if replica < len(view.sightings):
                self._poll(catalog, view, replica)
                self.after_poll(shard)
            else:
                self._seen.pop(seat, None)

    def _order(self, catalog: Catalog, view: View, replica: int) -> PollRequest:
        return PollRequest(
            cluster=catalog.latest.cluster,
            epoch=self.epoch,
            shard=view.shard,
            replica=replica,
            group=view.group,
            addresses=[each.address for each in view.addresses],
            down=[number for number, each in enumerate(view.sightings) if each.is_down],
            min_replicas=self._min_replicas,
        )

    def _poll(self, catalog: Catalog, view: View, replica: int) -> None:
        order, last = self._order(catalog, view, started_as(view.group, replica)), view.sightings[replica]
        if view.group.primary.replica == replica and last.answer is not None and not last.answer.cluster:
            is_heir = self.epoch != present_formation(catalog).epoch
            blank = Change(cluster=catalog.latest.cluster, shards=self.count, epoch=self.epoch)
            order.latest.CopyFrom(blank if is_heir else catalog.latest)
        seat, address = replica * self.count + view.shard, view.addresses[replica].address
        try:
            sighting = Sighting(self._calls.ask(seat, "Poll", order, _ANSWER_SECONDS, address))
        except Error as error:
            sighting = Sighting(last.reply, last.misses + 1, str(error))
        self._seen[seat] = address, sighting

    def dismiss_primary(self, before: View) -> None:
        """Tell one that has lost its seat of the new term, so that its calls need not time out."""
        catalog, replica = self._ledger.catalog, before.group.primary.replica
        view, address = self.view(before.shard, catalog), before.addresses[replica]

        def tell(order: PollRequest) -> Steps:
            yield None
            with contextlib.suppress(Error):
                self._calls.ask_at(address.address, "Poll", order, _ANSWER_SECONDS)

        if catalog is not None and before.group.term and address not in view.addresses:
            order = self._order(catalog, view, started_as(before.group, replica))
            self._threads[before.shard].start("dismissal", tell(order))
