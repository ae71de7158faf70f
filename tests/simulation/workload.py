"""Clients that check what they are told."""

import contextlib
import re

import numpy as np

import embedps
from embedps_server.lineup import present_formation

TRAINERS = 2
# One for each shard, if there are three.
IDS = np.array([0, 1, 2])
NAMES = [*(f"trainer{number}" for number in range(TRAINERS)), "reader", "operator", "scaler", "keeper"]


class Workload:
    """Trainer `n` adds 1 to value `n` of every row of "sums"."""

    def __init__(self, cluster):
        self._cluster, self._random = cluster, cluster.random
        self.is_on, self.running, self.begins_scalings = True, 0, True
        # Of each trainer's pushes.
        self.begun, self.acknowledged = np.zeros(TRAINERS), np.zeros(TRAINERS)
        # By row, the most that was acknowledged or that anybody has read.
        self._floor = np.zeros((len(IDS), TRAINERS))

    def create_tables(self, client, _clock):
        client.create_table(
            "sums", TRAINERS, index_num=len(IDS), optimizer=embedps.optim.SGD(1.0), initializer="zeros"
        )
        client.create_table("kept", 1, 200, initializer="zeros")
        client.create_table(
            "churn",
            3,
            15,
            optimizer=embedps.optim.Adam(0.1),
            admit_after=self._random.choice([1, 2]),
            eviction=self._random.choice(["lru", "lfu"]),
            ttl=self._random.choice([None, 8.0]),
            value_dtype=self._random.choice(["float32", "bfloat16"]),
        )

    def start(self):
        works = [lambda *given, number=number: self._train(number, *given) for number in range(TRAINERS)]
        works += [self._read, self._operate, *[self._scale, self._keep] * self._cluster.plan.reshapes]
        for name, work in zip(NAMES, works, strict=False):
            self.running += 1
            self._cluster.start_client(name, lambda *given, work=work: self._run(work, *given))

    def _run(self, work, client, clock):
        work(client, clock)
        self.running -= 1

    def _checked(self, read):
        floor = self._floor.copy()
        rows = read()
        assert (rows >= floor).all(), f"a stale read or a lost update: {rows.tolist()} < {floor.tolist()}"
        assert (rows <= self.begun).all(), f"an update counted twice: {rows.tolist()} > {self.begun.tolist()}"
        np.maximum(self._floor, rows, out=self._floor)

    def _train(self, number, client, clock):
        sums, churn = client.table("sums"), client.table("churn")
        gradient = np.tile(-np.eye(TRAINERS, dtype=np.float32)[number], (len(IDS), 1))
        lookup = sums.lookup(IDS)
        while self.is_on:
            clock.sleep(self._random.random() * 0.5)
            if self._random.random() < 0.2:
                found = churn.lookup([self._random.randrange(30) for _ in range(4)])
                churn.push_gradient(found, found.embeddings - 1)
                continue
            self.begun[number] += 1
            assert sums.push_gradient(lookup, gradient).applied == len(IDS), "a fence did not carry over"
            self.acknowledged[number] += 1
            np.maximum(self._floor, self.acknowledged, out=self._floor)

    def _read(self, client, clock):
        sums = client.table("sums")
        while self.is_on:
            clock.sleep(self._random.random() * 0.5)
            # As a client that has not heard of the last elections would.
            for link in client._connection.links:
                known, nodes = self._cluster.by_name[link.address], self._cluster.replicas
                peers = [
                    each.name for each in nodes if (each.epoch, each.shard) == (known.epoch, known.shard)
                ]
                link.move_to(self._random.choice(peers or [link.address]))
            self._checked(lambda: sums.get(IDS, insert=False))

    def _operate(self, client, clock):
        """Each of these raises if one before was done twice, or not at all."""
        while self.is_on and self._cluster.plan.changes_tables:
            clock.sleep(self._random.random() * 2)
            floor, copy = self._floor.copy(), client.table("sums").clone("copy")
            if self._random.random() < 0.5:
                client.checkpoint("saved", tables=["copy"])
                copy.clear()
                client.restore("saved")
                client.delete_checkpoint("saved")
            else:
                client.table("churn").alter(capacity=self._random.randint(12, 18))
            assert (copy.get(IDS, insert=False) >= floor).all(), "a copy lacks an update"
            client.drop_table("copy")

    def _scale(self, client, clock):
        plan, random = self._cluster.plan, self._random
        while self.begins_scalings:
            if random.random() < 0.2:
                self._cluster.start_client("canceller", self._cancel)
            try:
                client.scale(
                    random.randint(1, 3), random.choice([1, 1, 2] if plan.has_single_replicas else [2, 3])
                )
            except embedps.Error as error:
                if not re.search("it was cancelled|is moving|failed 8 times", str(error)):
                    raise
            clock.sleep(random.random() * 2)

    def _cancel(self, client, clock):
        clock.sleep(self._random.random() * 2)
        with contextlib.suppress(embedps.NotFound):
            client.cancel_scaling()

    def _keep(self, client, clock):
        """The only one to use its table, whose rows come and go."""
        table, random, rows = client.table("kept"), self._random, {}
        while self.is_on:
            clock.sleep(random.random() * 0.3)
            ids = random.sample(range(40), 8)
            expected = [rows.get(id_, 0) for id_ in ids]
            assert table.get(ids, insert=False)[:, 0].tolist() == expected, "a stale read or a lost update"
            if random.random() < 0.6:
                rows |= dict.fromkeys(ids, value := random.randint(1, 1 << 20))
                table.put(ids, np.full((len(ids), 1), value, np.float32))
            else:
                assert table.erase(ids) == sum(rows.pop(id_, 0) > 0 for id_ in ids), (
                    "an erasure counted twice"
                )
        assert sorted(table.get_keys()) == sorted(rows), "a stale read or a lost update"

    def check_the_end(self, client, _clock):
        assert client.table("sums").get(IDS, insert=False).tolist() == [self.acknowledged.tolist()] * len(IDS)
        assert [table.name for table in client.tables()] == ["churn", "kept", "sums"]
        _, shards, replicas = present_formation(self._cluster.catalog())
        assert [each.replicas for each in client.verify()] == [replicas] * shards
