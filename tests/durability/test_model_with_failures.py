"""A shard and its coordinator against an OrderedDict, through snapshots, restarts and failures."""

import copy
import itertools
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest

from embedps_server.store import capture
from embedps_server.store.eviction import recency
from tests.support.direct_cluster import small_spec
from tests.support.failing_store import FailingStore, Failure
from tests.support.model import MOVES, Game

POOL = [0, -1, 2**63 - 1, -(2**63), *range(1, 120)]
CALLS = (Game.train, Game.push, Game.put, Game.erase, Game.reinitialize, Game.clear)


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    # So that calls, and sweeps of the LRU queue, fall between the pieces of even these tables.
    monkeypatch.setattr(capture, "_PIECE_BYTES", 200)
    monkeypatch.setattr(recency, "_LEAST_SWEEP", 4)


class DurableGame(Game):
    def __init__(self, seed, folder, eviction):
        super().__init__(seed, POOL, partial(FailingStore, folder), eviction)
        self._names = map("t{}".format, itertools.count())
        # The model when the checkpoint was taken, and its table's name.
        self._saved = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.cluster.close()

    @contextmanager
    def _calls_in_between(self):
        """Gives the model as it is now. A change that is to fail could be repeated at another instant."""
        threads, instant = self.store.cluster.threads, copy.deepcopy(self.model)
        if self.store.failure is None:
            threads.between_steps = lambda: self.random.choice(CALLS[:-1] * 4 + CALLS[-1:])(self)
        yield instant
        threads.between_steps = lambda: None

    def _take_over(self, model):
        self.model, model.counts = model, Counter()

    def begin_snapshot(self):
        self.store.attempt(lambda: self.store.cluster.begin_snapshot())

    def advance_snapshot(self):
        steps = self.random.randint(1, 8)
        self.store.attempt(lambda: [self.store.cluster.threads.step() for _ in range(steps)])
        self.store.cluster.machine.clock.sleep(60)

    def whole_snapshot(self):
        self.store.cluster.machine.clock.sleep(60)
        self.store.attempt(lambda: self.store.cluster.begin_snapshot() or self.store.cluster.threads.settle())

    def kill(self):
        before = self.store.logical_state()
        self.store.restart()
        assert self.store.logical_state() == before

    def stop(self):
        before = self.store.logical_state()
        self.store.restart(snapshot=True)
        assert self.store.logical_state() == before

    def checkpoint(self):
        with self._calls_in_between() as instant:
            self.store.change("create_checkpoint", name="saved", tables=[self.store.name], overwrite=True)
        self._saved = instant, self.store.name

    def restore(self):
        if self._saved is not None and self._saved[1] == self.store.name:
            self.store.change("restore_checkpoint", name="saved")
            self._take_over(copy.deepcopy(self._saved[0]))

    def go_on_with_a_clone(self):
        source, clone = self.store.name, next(self._names)
        with self._calls_in_between() as instant:
            self.store.clone(clone)
        self.compare()
        self.store.name, self.lookups = clone, []
        self._take_over(instant)
        self.store.change("drop_table", name=source)

    def create(self):
        self.store.change("create_table", spec=small_spec("other"))

    def drop(self):
        self.store.change("drop_table", name="other")

    def delete_checkpoint(self):
        self.store.change("delete_checkpoint", name="saved")


DURABLE_MOVES = MOVES | {
    DurableGame.begin_snapshot: 4,
    DurableGame.advance_snapshot: 25,
    DurableGame.kill: 2,
    DurableGame.stop: 0.5,
    DurableGame.checkpoint: 2,
    DurableGame.restore: 2,
    DurableGame.go_on_with_a_clone: 1,
}


@pytest.mark.parametrize("failing", [0, 0.3], ids=["sound", "failing"])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_random_moves_agree_with_an_ordered_dict(tmp_path, seed, failing, eviction):
    with DurableGame(seed, tmp_path, eviction) as game:
        random = game.random
        for move in random.choices(list(DURABLE_MOVES), list(DURABLE_MOVES.values()), k=300):
            if random.random() < failing and move is not Game.ask_too_much:
                game.store.failure = Failure(random.randrange(random.choice([100, 400])))
            move(game)
            game.store.failure = None
            game.compare()
        game.kill()
        game.compare()


@pytest.mark.parametrize(
    "move",
    [
        *CALLS,
        Game.alter,
        DurableGame.create,
        DurableGame.drop,
        DurableGame.go_on_with_a_clone,
        DurableGame.checkpoint,
        DurableGame.restore,
        DurableGame.delete_checkpoint,
        DurableGame.whole_snapshot,
    ],
    ids=lambda move: move.__name__,
)
@pytest.mark.slow
def test_a_failure_at_every_step_is_a_true_refusal_or_is_applied_once(tmp_path, move):
    with DurableGame(5, tmp_path, "lfu") as game:
        game.alter_to(12, 2, "lfu")
        for number in itertools.count():
            # The same moves lead to the same kind of state, so that the steps keep their numbers.
            game.random.seed(1)
            for earlier in (Game.clear, Game.put, Game.train, Game.train, *NEEDS.get(move, ())):
                earlier(game)
            failure = game.store.failure = Failure(number)
            move(game)
            game.compare()
            for later in (Game.train, Game.push, *UNDOES.get(move, ())):
                later(game)
            game.alter_to(12, 2, "lfu")
            if number % 10 == 0:
                game.stop()
            game.compare()
            if failure.where is None:
                break
        assert number > 20
        assert "refused" in game.store.outcomes or move is DurableGame.whole_snapshot


NEEDS = {
    DurableGame.drop: [DurableGame.create],
    DurableGame.restore: [DurableGame.checkpoint],
    DurableGame.delete_checkpoint: [DurableGame.checkpoint],
}
UNDOES = {DurableGame.create: [DurableGame.drop]}
