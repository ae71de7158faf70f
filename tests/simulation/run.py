"""One seed: faults under load, then progress with some servers still gone, then equal replicas."""

import logging
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from random import Random
from unittest import mock

from embedps_server.lineup import lineup_of, present_formation
from embedps_server.log import spares
from embedps_server.shard.replica import parcels
from embedps_server.store.succession import bequest
from tests.simulation import workload
from tests.simulation.cluster import Cluster
from tests.simulation.faults import Faults
from tests.simulation.scheduler import Scheduler

_FAULTY_SECONDS, _PATIENCE = 8.0, 200.0
_EVENTS = {
    "fails over": "failovers",
    "gets a snapshot": "snapshots sent",
    "unacknowledged records": "logs cut",
    "has taken charge": "coordinators that took charge",
    "operator promoted": "promotions out of step",
    "scaled to": "scalings",
    "giving the scaling up": "scalings given up",
    "the old shards go on": "switches given up",
    "has moved": "moves",
}


@dataclass(frozen=True)
class Plan:
    shards: int
    replicas: int
    min_replicas: int
    durability: str
    uses_etcd: bool
    changes_tables: bool
    # Whether it is scaled and its replicas move, and whether a shard may then have a single one.
    reshapes: bool
    has_single_replicas: bool
    loss: float
    lateness: float
    repetition: float
    drift: float
    fault_gap: float

    @classmethod
    def draw(cls, random):
        def rate():
            return random.choice([0, 0.01, 0.1]) * random.random()

        reshapes = random.random() < 0.4
        has_single_replicas = reshapes and random.random() < 0.5
        return cls(
            shards=random.choice([1, 1, 2]),
            replicas=random.choice([1, 1, 2] if has_single_replicas else [2, 2, 3]),
            min_replicas=1 if has_single_replicas else random.choice([1, 1, 1, 2]),
            reshapes=reshapes,
            has_single_replicas=has_single_replicas,
            durability=random.choice(["journal", "journal", "fsync"]),
            uses_etcd=random.random() < 0.5,
            changes_tables=random.random() < 0.4,
            loss=rate(),
            lateness=rate(),
            repetition=rate(),
            drift=random.choice([0, 0.01, 0.5]),
            fault_gap=random.choice([0.3, 0.7, 1.5]),
        )


class Trace(logging.Handler):
    """What the processes log, by simulated time."""

    def __init__(self, scheduler):
        super().__init__()
        self._scheduler, self.lines, self.surprises = scheduler, [], []
        self.at_a_switch = lambda: None

    def emit(self, record):
        self.lines.append(f"{self._scheduler.now:10.6f} {self.format(record)}")
        if record.msg.startswith("switching"):
            self.at_a_switch()
        if record.exc_info:
            self.surprises.append(self.lines[-1])


class Run:
    def __init__(self, seed):
        self._scheduler = Scheduler(Random(seed))
        self.plan, self.trace = Plan.draw(self._scheduler.random), Trace(self._scheduler)
        self._cluster = Cluster(self._scheduler, self.plan)
        self._faults, self._work = Faults(self._cluster, workload.NAMES), workload.Workload(self._cluster)
        self.trace.at_a_switch = self._faults.aim_at_a_switch

    def __call__(self):
        """Returns counts of what happened, or raises."""
        logger = logging.getLogger("embedps")
        with ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
            stack.enter_context(mock.patch.multiple(logger, handlers=[self.trace], propagate=False))
            # So small that a few records fill a file, and a snapshot travels in pieces.
            stack.enter_context(mock.patch.object(spares, "JOURNAL_FILE_BYTES", 2048))
            stack.enter_context(
                mock.patch.object(parcels, "PIECE_BYTES", self._scheduler.random.choice([512, 8192]))
            )
            stack.enter_context(mock.patch.multiple(bequest, PAGE_BYTES=400, IDS_PER_PAGE=16))
            stack.enter_context(closing(self._cluster))
            self._phases()
        assert not self.trace.surprises, self.trace.surprises[0]
        counts = self._faults.counts + Counter(
            name for line in self.trace.lines for text, name in _EVENTS.items() if text in line
        )
        counts.update(
            {"pushes": int(self._work.acknowledged.sum()), "messages": self._cluster.network.messages}
        )
        return counts

    def _await(self, what, condition):
        def is_true():
            self._help_stranded_shards()
            return condition()

        assert self._scheduler.run(_PATIENCE, is_true), f"waited in vain for {what}"

    def _as_client(self, what, work):
        done = []
        self._cluster.start_client("checker", lambda *given: done.append(work(*given)))
        self._await(what, lambda: done)

    def _phases(self):
        cluster, work, faults = self._cluster, self._work, self._faults
        for node in cluster.nodes:
            node.start()
        self._as_client("the tables", work.create_tables)
        work.start()
        if self.plan.reshapes:
            cluster.seating.begins_moves = self._scheduler.random.random() < 0.4
            cluster.seating.keep_following()
        faults.begin()
        self._scheduler.run(_FAULTY_SECONDS)
        faults.end()
        cluster.seating.begins_moves = work.begins_scalings = False

        gone = self._minority()
        logging.getLogger("embedps").info("HEALED but for %s", [node.name for node in gone])
        for node in cluster.nodes:
            node.kill() if node in gone else node.start()
        wanted = work.acknowledged + 2

        def has_progressed():
            for node in cluster.nodes:
                if node not in gone or (node.epoch and self._is_needed(node)):
                    node.start()
            return (work.acknowledged >= wanted).all()

        self._await("progress", has_progressed)
        work.is_on = False
        for node in gone:
            node.start()
        self._await("the clients to end", lambda: not work.running)
        self._await("the last move", self._is_in_shape)
        self._as_client("equal replicas", work.check_the_end)

    def _is_needed(self, node):
        """A drop, a scaling or a move that was under way may have left too few others in step."""
        others = set(self._faults.survivors(node.epoch, node.shard)) - {node}
        return len(others) < (self.plan.min_replicas if self.plan.reshapes else 1)

    def _is_in_shape(self):
        lineup = lineup_of(catalog := self._cluster.catalog())
        return lineup.present == present_formation(catalog) and not (lineup.move or lineup.is_scaling)

    def _minority(self):
        """A replica of each shard and a coordinator, where the others can do without them."""
        cluster, random, plan = self._cluster, self._scheduler.random, self.plan
        gone = [random.choice(cluster.coordinators)] if plan.uses_etcd else []
        epoch, shards, replicas = present_formation(cluster.catalog())
        is_steady = not plan.reshapes or plan.min_replicas == 1
        for shard in range(shards if replicas > plan.min_replicas and is_steady else 0):
            node = random.choice(
                [each for each in cluster.replicas if (each.epoch, each.shard) == (epoch, shard)]
            )
            if set(self._faults.survivors(epoch, shard)) - {node}:
                gone.append(node)
        return gone

    def _help_stranded_shards(self):
        """A primary may lose its disk just as its wish to drop the others is granted. They have it all."""
        cluster = self._cluster
        if self._faults.have_destroyed:
            epoch = present_formation(catalog := cluster.catalog()).epoch
            for shard, group in enumerate(catalog.groups if cluster.seating.knows(epoch) else ()):
                nodes = cluster.seating.replicas_of(catalog, epoch, shard)
                if all(nodes[member.replica].stored_life() != member.life for member in group.in_step):
                    for node in filter(None, nodes):
                        node.start()
                    cluster.promote(shard, accept_loss=True, if_all_answer=True)
