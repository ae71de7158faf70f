"""One shard's table, driven the way that the calls drive it."""

import dataclasses

import numpy as np

from embedps import TableSpec, init, optim
from embedps._core.spec import spec_to_message
from embedps.v1.table_pb2 import TableInfo
from embedps_server.store.alteration import Alteration
from embedps_server.store.gradients import Summand
from embedps_server.store.table import Table
from embedps_server.store.table_share import Home, TableShare


def _share(spec):
    # With a seed of 0, a test can choose ids that collide.
    return TableShare(TableInfo(spec=spec_to_message(spec)), Home(0, 1, hash_seed=0))


class Store:
    def __init__(self, dim=2, capacity=1000, **options):
        defaults = {"optimizer": optim.SGD(1.0), "initializer": init.Uniform(-1, 1), "seed": 7}
        spec = TableSpec("t", (dim,), capacity, **defaults | options)
        self.table = Table(_share(spec))

    def _find(self, ids):
        return self.table.find(np.array(ids, np.int64))

    def _rows(self, slots):
        rows = np.empty((len(slots), self.table.width), np.float32)
        self.table.read(slots, rows)
        return rows

    def read(self, ids):
        return self._rows(self._find(ids).slots)

    def train(self, ids):
        """Rows, evicted ids and the fence."""
        found = self._find(ids)
        self.table.make_room(len(ids), found.absent)
        evicted = self.table.train(found)
        self.table.recent.remember(found.ids, self.table.clock, found.slots, clients=1)
        return self._rows(found.slots), evicted.tolist(), self.table.clock

    def put(self, ids, rows):
        found = self._find(ids)
        self.table.make_room(len(ids), found.absent)
        return self.table.put(found, self._shaped(rows)).tolist()

    def push(self, *summands, lr=None):
        """Each summand is (ids, gradients, fence)."""
        summands = [
            Summand(np.array(ids, np.int64), self._shaped(rows), fence) for ids, rows, fence in summands
        ]
        summands = [
            summand._replace(slots=self.table.recent.recall(summand.ids, summand.fence))
            for summand in summands
        ]
        update = self.table.accept(summands)
        self.table.step(update, self.table.spec.optimizer.lr if lr is None else lr)
        return update.applied, update.stale

    def _shaped(self, rows):
        return np.array(rows, np.float32).reshape(-1, self.table.width)

    def erase(self, ids):
        return self.table.erase(np.array(ids, np.int64))

    def reinitialize(self, ids):
        self.table.reinitialize(np.array(ids, np.int64))

    def alter(self, **changes):
        spec = dataclasses.replace(self.table.spec, **changes)
        Alteration(self.table, _share(spec)).apply(self.table)

    def clear(self):
        self.table = self.table.cleared()

    def order(self):
        """Resident ids, least recently used first."""
        directory = self.table.directory
        return directory.entries["id"][directory.order()].tolist()

    def hottest(self, count):
        directory = self.table.directory
        return directory.entries["id"][directory.hottest(count)].tolist()
