"""A quick set of seeds, and proof that the simulation would notice a broken rule."""

import itertools

import pytest

from embedps_server.replication import election, life
from embedps_server.replication.primary import Primary
from embedps_server.store.state import ShardState
from tests.simulation.run import Run

_CONFIRMS = Primary.confirms


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_seeds_pass(first):
    for seed in range(first, first + 20):
        assert Run(seed)()["pushes"], seed


def test_a_seed_replays_exactly():
    for seed in range(3):
        runs = [Run(seed), Run(seed)]
        assert runs[0]() == runs[1]()
        assert runs[0].trace.lines == runs[1].trace.lines


def reply_before_the_backup_has_the_record(patch):
    patch.setattr(Primary, "confirms", lambda self, index, question: _CONFIRMS(self, 0, question))


def promote_a_replica_that_is_out_of_step(patch):
    patch.setattr(
        election, "eligible", lambda _, sightings, __: [n for n, each in enumerate(sightings) if each.answer]
    )


def read_without_asking_the_backups(patch):
    patch.setattr(Primary, "confirms", lambda self, index, question: _CONFIRMS(self, index, 0))


def count_a_rebooted_replica_as_in_step(patch):
    patch.setattr(life, "life_goes_on", lambda stored, has_state, _boot: has_state)


def serve_after_retiring(patch):
    patch.setattr(ShardState, "check_serving", lambda _self: None)


# With a seed that is known to find each, to save time. If that no longer does, later ones are tried.
BUGS = {
    reply_before_the_backup_has_the_record: 18,
    promote_a_replica_that_is_out_of_step: 17,
    read_without_asking_the_backups: 10,
    count_a_rebooted_replica_as_in_step: 111,
    serve_after_retiring: 1,
}


def first_to_notice(first, count):
    for seed in itertools.islice(itertools.count(first), count):
        try:
            Run(seed)()
        except AssertionError as error:
            if "a stale read or a lost update" in str(error):
                return seed
        except Exception:
            pass  # It shows in other ways too, which are not what this looks for.
    return None


@pytest.mark.parametrize("plant", BUGS)
def test_a_planted_bug_is_caught(plant):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        seed = first_to_notice(BUGS[plant], 600)
    assert seed is not None
    Run(seed)()
