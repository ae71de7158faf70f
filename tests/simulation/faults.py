"""What goes wrong. Nothing destroys a shard's last replica that is in step: no protocol survives that."""

import logging
from collections import Counter

from tests.simulation import model_etcd
from tests.simulation.cluster import FOLDER

_log = logging.getLogger("embedps.simulation")


class Faults:
    def __init__(self, cluster, client_names):
        self._cluster, self._scheduler, self._random = cluster, cluster.scheduler, cluster.random
        self._names = [*(node.name for node in cluster.nodes), *client_names, model_etcd.NAME]
        self._clients = client_names
        kinds = [self.kill, self.crash, self.pause, self.partition, self.isolate, self.stop, self.snapshot]
        kinds += [self.cut_power, self.lose_disk, self.delete_folder, self.hand_over]
        self._kinds, self._weights = kinds, [self._random.choice([0, 0.3, 1, 1, 3]) + 0.01 for _ in kinds]
        self._is_on = False
        self.counts = Counter()
        # Lives of which the disk may lack records.
        self._doomed = set()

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

    def _strike(self):
        if self._is_on:
            random, cluster = self._random, self._cluster
            node = random.choice(cluster.nodes if random.random() < 0.4 else cluster.replicas)
            (kind,) = random.choices(self._kinds, self._weights)
            if kind(node) is not False:
                self.counts[kind.__name__] += 1
                _log.info("FAULT %s %s", kind.__name__, node.name)
            # Often two at once.
            gap = 0.001 if random.random() < 0.3 else random.expovariate(1 / cluster.plan.fault_gap)
            self._scheduler.after(gap, self._strike)

    def _seconds(self):
        return self._random.random() * self._random.choice([0.2, 1.0, 6.0])

    def _restart_later(self, node):
        self._scheduler.after(self._seconds(), lambda: self._is_on and node.start())

    def _shard_of(self, node):
        return self._cluster.replicas.index(node) % self._cluster.plan.shards

    def survivors(self, shard):
        """The replicas that are in step, and whose disks have all of it."""
        nodes, members = self._cluster.replicas_of(shard), self._cluster.catalog().groups[shard].in_step
        return [
            node
            for node, life in ((nodes[member.replica], member.life) for member in members)
            if life not in self._doomed and node.stored_life() == life and self._has_snapshot(node)
        ]

    def _has_snapshot(self, node):
        return any(name.startswith("snapshot") and "." not in name for name in node.disk().children(FOLDER))

    def _may_destroy(self, node):
        if node not in self._cluster.replicas or not set(self.survivors(self._shard_of(node))) - {node}:
            return False
        self._doomed.add(node.stored_life())
        return True

    def may_kill(self, node):
        """One whose folder was deleted has its rows only in memory for a while."""
        is_fragile = node in self._cluster.replicas and not (node.stored_life() and self._has_snapshot(node))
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
        """An operator makes it the primary."""
        if node not in self._cluster.replicas:
            return False
        replica, shard = divmod(self._cluster.replicas.index(node), self._cluster.plan.shards)
        self._cluster.promote(shard, replica=replica)

    def cut_power(self, node):
        loses_records = node in self._cluster.replicas and self._cluster.plan.durability == "journal"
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
        node.drive.erase()
