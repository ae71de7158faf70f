"""The launcher's part: it runs the replicas that the stored catalog asks for, and says where they are."""

import contextlib

import embedps
from embedps.v1.storage_pb2 import Move
from embedps_server.config import ShardAddress
from embedps_server.coordinator.epochs import groups_of
from embedps_server.coordinator.moves import end_move
from embedps_server.lineup import lineup_of
from embedps_server.replication.life import is_arrival


class Seating:
    def __init__(self, cluster, first):
        self._cluster, self._random = cluster, cluster.random
        # By epoch and seat.
        self._seated = {first.epoch: [cluster.new_replica(first, seat) for seat in range(first.seats)]}
        self._formations, self._arrival, self._move = {first.epoch: first}, None, None
        self.begins_moves = False

    def replicas_at_start(self, formation):
        return max(self._formations.get(formation.epoch, formation).replicas, formation.replicas)

    def knows(self, epoch):
        return epoch in self._formations

    def replicas_of(self, catalog, epoch, shard):
        """By their numbers in this catalog. None for one that has no process yet."""
        formation, groups = self._formations[epoch], groups_of(catalog, epoch)
        nodes = self._seated[epoch][shard :: formation.shards]
        if catalog.HasField("move") and catalog.move.shard == shard:
            arrival = self._arrival if self._move == catalog.move.node else None
            if catalog.move.stage == Move.DONE:
                nodes[catalog.move.replica] = arrival
            elif is_arrival(groups[shard], groups[shard].replicas - 1):
                nodes[groups[shard].replicas - 1 :] = [arrival]
        return nodes

    def tell(self, office):
        addresses = office.surroundings.addresses
        for epoch, nodes in self._seated.items():
            addresses.update(epoch, [ShardAddress(node.name) for node in nodes])
        catalog = office.coordinator and office.coordinator.ledger.catalog
        is_known = catalog is not None and self._arrival and catalog.move.node == self._move
        addresses.arrival = ShardAddress(self._arrival.name if is_known else "")

    def keep_following(self):
        cluster = self._cluster
        self._follow(lineup := lineup_of(cluster.catalog()))
        for node in cluster.coordinators:
            if node.server is not None:
                self.tell(node.server)
        for coordinator, process in cluster.in_charge():
            process.spawn(self._see_to_moves, coordinator, lineup)
        cluster.scheduler.after(self._random.random() * 0.3, self.keep_following)

    def _follow(self, lineup):
        self._formations = {each.epoch: each for each in (lineup.present, lineup.coming) if each}
        for epoch in sorted(self._seated.keys() | self._formations.keys()):
            formation, nodes = self._formations.get(epoch), self._seated.setdefault(epoch, [])
            while len(nodes) > (formation.seats if formation else 0):
                self._remove(nodes.pop())
            while formation and len(nodes) < formation.seats:
                nodes.append(self._start(formation, len(nodes)))
        present, move = lineup.present, lineup.move
        if self._arrival and (move is None or move.node != self._move):
            if self._arrival not in self._seated.get(self._arrival.epoch, ()):
                self._remove(self._arrival)
            self._arrival = None
        if move is not None:
            seat, nodes = move.replica * present.shards + move.shard, self._seated[present.epoch]
            if self._arrival is None:
                self._arrival, self._move = self._start(present._replace(replicas=2), seat), move.node
            if move.stage == Move.DONE and nodes[seat] is not self._arrival:
                self._remove(nodes[seat])
                nodes[seat] = self._arrival

    def _start(self, formation, seat):
        node = self._cluster.new_replica(formation, seat)
        node.start()
        return node

    def _remove(self, node):
        """Often late, and until then it may restart and be asked by clients that know no better."""

        def remove():
            node.is_removed = True
            node.kill()

        self._cluster.scheduler.after(self._random.choice([0, 1, 6]) * self._random.random(), remove)

    def _see_to_moves(self, coordinator, lineup):
        move, random = lineup.move, self._random
        with contextlib.suppress(embedps.Error, OSError):
            if move is None and self.begins_moves and random.random() < 0.1:
                coordinator.begin_move(random.randrange(lineup.present.seats), str(random.getrandbits(64)))
            elif move is not None and (move.stage == Move.DONE or random.random() < 0.03):
                coordinator.ledger.update(lambda catalog: end_move(catalog, move))
