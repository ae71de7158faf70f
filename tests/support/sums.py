"""A table in which every push adds a whole number, so that one lost or applied twice shows."""

import numpy as np

from embedps import optim

# Each of two shards' halves is large enough for shared memory.
IDS, DIM = np.arange(2048), 16


def sums_table(client, name="sums"):
    """On two shards, the first owns the first half of `IDS`."""
    return client.create_table(name, DIM, index_num=len(IDS), optimizer=optim.SGD(1.0), initializer="zeros")


def add(table, amount, lookup=None):
    return table.push_gradient(lookup or table.lookup(IDS), np.full((len(IDS), DIM), -amount, np.float32))


def sums(table, ids=IDS):
    """The distinct values in these rows."""
    return np.unique(table.get(ids, insert=False)).tolist()
