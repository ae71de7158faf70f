"""What goes wrong. Nothing destroys a shard's last replica that is in step: no protocol survives that."""

import logging
from collections import Counter

from embedps_server.coordinator.epochs import groups_of
from embedps_server.lineup import present_formation
from tests.simulation import model_etcd
from tests.simulation.cluster import FOLDER

_log = logging.getLogger("embedps.simulation")


class Faults:
    def __init__(self, cluster, client_names):
        self._cluster, self._scheduler, self._random = cluster, cluster.scheduler, cluster.random
        self._clients = client_names
        kinds = [self.kill, self.crash, self.pause, self.partition, self.isolate, self.stop, self.snapshot]
        kinds += [self.cut_power, self.lose_disk, self.delete_folder, self.hand_over]
        self._kinds, self._weights = kinds, [self._random.choice([0, 0.3, 1, 1, 3]) + 0.01 for _ in kinds]
        self._is_on = False
        self.counts = Counter()
        # Lives of which the disk may lack records.
        self._doomed, self._erased = set(), set()

    @property
    def _names(self):
        return [*(node.name for node in self._cluster.nodes), *self._clients, model_etcd.NAME]

    @property
    def have_destroyed(self):
        return bool(self._doomed)

    def begin(self):
        network, plan = self._cluster.network, self._cluster.plan
        network.loss, network.lateness, network.repetition = plan.loss, plan.lateness, plan.repetition
        self._is_on = True
        self._strike()

    def end(self):
        """Nodes that are down stay so."""
        network, self._is_on = self._cluster.network, False
        network.loss = network.lateness = network.repetition = 0
        network.cut_until.clear()
        for node in self._cluster.nodes:
            node.before_change = lambda: None

    def aim_at_a_switch(self):
        """It is over too soon for many faults to hit it by chance."""
        if self._random.random() < 0.7:
            self._scheduler.after(self._random.random() * 0.1, self._strike, False)

    def _strike(self, goes_on=True):
        if self._is_on:
            random, cluster = self._random, self._cluster
            node = random.choice(cluster.nodes if random.random() < 0.4 else cluster.replicas)
            (kind,) = random.choices(self._kinds, self._weights)
            if kind(node) is not False:
                self.counts[kind.__name__] += 1
                _log.info("FAULT %s %s", kind.__name__, node.name)
            # Often two at once.
            gap = 0.001 if random.random() < 0.3 else random.expovariate(1 / cluster.plan.fault_gap)
            if goes_on:
                self._scheduler.after(gap, self._strike)

    def _seconds(self):
        return self._random.random() * self._random.choice([0.2, 1.0, 6.0])

    def _restart_later(self, node):
        self._scheduler.after(self._seconds(), lambda: self._is_on and node.start())

    def survivors(self, epoch, shard, staying=False):
        """The replicas that are in step, and whose disks have all of it. Some may be about to be dropped."""
        cluster, catalog = self._cluster, self._cluster.catalog()
        if not (groups := groups_of(catalog, epoch)) or not cluster.seating.knows(epoch):
            return []
        nodes, members = cluster.seating.replicas_of(catalog, epoch, shard), groups[shard].in_step
        if staying and cluster.plan.reshapes:
            leaving = catalog.move.replica if catalog.HasField("move") else None
            members = [each for each in members if each.replica < 2 and each.replica != leaving]
        return [
            node
            for node, life in ((nodes[member.replica], member.life) for member in members)
            if life not in self._doomed and node.stored_life() == life and self._has_snapshot(node)
        ]

    def _is_heir(self, node):
        return node.epoch == self._cluster.catalog().scaling.epoch

    def _is_left_over(self, node):
        catalog = self._cluster.catalog()
        return node.epoch not in (present_formation(catalog).epoch, catalog.scaling.epoch)

    def _has_snapshot(self, node):
        return any(name.startswith("snapshot") and "." not in name for name in node.disk().children(FOLDER))

    def _may_destroy(self, node):
        if node not in self._cluster.replicas or self._cluster.plan.has_single_replicas:
            return False
        can_copy_again = self._is_heir(node) and not self._cluster.catalog().scaling.retirement
        if not (can_copy_again or set(self.survivors(node.epoch, node.shard, staying=True)) - {node}):
            return False
        self._doomed.add(node.stored_life())
        return True

    def may_kill(self, node):
        """One whose folder was deleted has its rows only in memory for a while."""
        is_fragile = node in self._erased and not (node.stored_life() and self._has_snapshot(node))
        return node.is_up and (not is_fragile or self._may_destroy(node))

    def kill(self, node):
        if not self.may_kill(node):
            return False
        node.kill()
        self._restart_later(node)

    def crash(self, node):
        """Between two changes to its disk, perhaps in the next process."""
        left = self._random.randint(0, 12)

        def count_down():
            nonlocal left
            if (left := left - 1) < 0:
                node.before_change = lambda: None
                _log.info("FAULT %s crashes now", node.name)
                self.kill(node)

        node.before_change = count_down

    def stop(self, node):
        """As at SIGTERM."""
        if node not in self._cluster.replicas or node.server is None or not self.may_kill(node):
            return False
        process, server, node.server = node.process, node.server, None

        def stop_cleanly():
            server.close()
            process.die()
            self._scheduler.after(self._seconds(), node.start)

        process.spawn(stop_cleanly)

    def pause(self, node):
        node.process.paused_until = self._scheduler.now + self._seconds()

    def partition(self, node):
        ends = self._random.sample([node.name, self._random.choice(self._names)], 2)
        self._cluster.network.cut_until[tuple(ends)] = self._scheduler.now + self._seconds()

    def isolate(self, node):
        """From the other servers. Some clients still reach it, and believe in it."""
        until = self._scheduler.now + 3 + self._seconds()
        believers = self._random.choice([self._clients, ["reader"], ["reader"]])
        for name in self._names:
            if name not in believers:
                self._cluster.network.cut_until |= {(node.name, name): until, (name, node.name): until}

    def snapshot(self, node):
        if node not in self._cluster.replicas or node.server is None:
            return False
        node.process.spawn(node.server.shard.storage.snapshots.request)

    def hand_over(self, node):
        """An operator names its shard's primary."""
        if node not in self._cluster.replicas:
            return False
        self._cluster.promote(node.shard, replica=self._random.randrange(3))

    def cut_power(self, node):
        loses_records = node in self._cluster.replicas and self._cluster.plan.durability == "journal"
        if loses_records and (self._is_left_over(node) or (self._is_heir(node) and not node.stored_life())):
            # What a scaling depends on must be on the disk.
            loses_records = False
        is_safe = not loses_records and (node not in self._cluster.replicas or self.may_kill(node))
        if not (is_safe or self._may_destroy(node)):
            return False
        node.kill()
        node.drive.cut_power(self._random)
        self._cluster.network.dark.add(node.name)
        self._restart_later(node)

    def lose_disk(self, node):
        if not self._may_destroy(node):
            return False
        node.kill()
        node.drive.erase()
        self._restart_later(node)

    def delete_folder(self, node):
        if not self._may_destroy(node):
            return False
        self._erased.add(node)
        node.drive.erase()
