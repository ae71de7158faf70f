"""Each change fails at each of its steps. Whatever the coordinator then says is true."""

import errno
import itertools

import pytest

import embedps
from embedps._core.errors import StorageUnavailable
from embedps_server.coordinator.operations import RECHECK_SECONDS
from embedps_server.rpc.hosting import Unanswered
from tests.support.coordinator_world import Died, World, table_spec

SHARD_STEPS = ("Stage", "Commit", "WriteCheckpoint")
CHANGES = {
    "create": ("create_table", {"spec": table_spec("new")}),
    "alter": ("alter_table", {"incarnation": 1, "capacity": 50}),
    "drop": ("drop_table", {"name": "a"}),
    "clone": ("clone_tables", {"sources": {"copy": 1}}),
    "checkpoint": ("create_checkpoint", {"name": "new"}),
    "overwrite": ("create_checkpoint", {"name": "saved", "overwrite": True, "metadata": '{"new": 1}'}),
    "restore": ("restore_checkpoint", {"name": "saved"}),
    "delete": ("delete_checkpoint", {"name": "saved"}),
}
# For the disk's steps, and for the shards'.
FAULTS = {
    "away": (OSError(errno.EIO, "Input/output error"), embedps.Unavailable("no answer", (1,))),
    "refusing": (OSError(errno.ENOSPC, "No space left on device"), embedps.CapacityExceeded("no room")),
    "no memory": (MemoryError(), MemoryError()),
    "death": (Died(), Died()),
}


def prepared(folder):
    world = World(folder)
    world.change("create_table", spec=table_spec("a"))
    world.change("create_checkpoint", name="saved")
    return world


def failing(step, fault, lasting):
    """Fails at that step. If it is `lasting`, all later steps of the same kind fail too."""
    numbers, struck = itertools.count(), []

    def on_step(name):
        of_shard = name.endswith(SHARD_STEPS)
        if next(numbers) == step or (lasting and struck == [of_shard]):
            struck[:] = [of_shard]
            raise FAULTS[fault][of_shard].with_traceback(None)

    return on_step, struck


@pytest.mark.parametrize(
    ("fault", "lasting"),
    [("away", False), ("away", True), ("refusing", True), ("no memory", False), ("death", True)],
)
@pytest.mark.parametrize("change", CHANGES)
def test_an_error_leaves_nothing_or_says_so_and_a_repeat_applies_once(tmp_path, change, fault, lasting):
    method, fields = CHANGES[change]
    sound = prepared(tmp_path / "sound")
    before, expected, after = sound.state(), sound.change(method, **fields), sound.state()
    outcomes = set()
    for step in itertools.count():
        world = prepared(tmp_path / str(step))
        _, request = world.request(method, **fields)
        world.on_step, struck = failing(step, fault, lasting)
        try:
            outcome = world.send(method, request)
        except (Exception, Died) as error:
            outcome = error
        world.on_step = lambda name: None
        if not struck:
            break
        outcomes.add(type(outcome))
        if isinstance(outcome, Died):
            world.start_coordinator()
        if isinstance(outcome, Died | Unanswered):
            assert world.state() in (before, after), step
        elif isinstance(outcome, Exception):
            assert isinstance(outcome, embedps.Error | OSError | MemoryError)
            assert world.state() == before, (step, outcome)
            if not lasting or struck == [True]:
                assert len(list(world.folder.glob("checkpoints/*/parts-*"))) == 1, step
            # No trace comes back from the disk either.
            world.start_coordinator()
            assert world.state() == before
        else:
            assert world.state() == after, step
        if step % 2:
            world.idle(RECHECK_SECONDS)
            world.check_shards_follow()
        answer = world.send(method, request)
        assert (answer.done, answer.tables, answer.rows) == (True, expected.tables, expected.rows)
        assert world.state() == after, step
        world.check_shards_follow()
        world.change("create_table", spec=table_spec("next"))
        world.start_coordinator()
        assert world.state()[0] == after[0] + 1
        world.check_shards_follow()
    assert step > 15
    assert outcomes & {Died, Unanswered}


@pytest.mark.parametrize("change", ["create", "restore", "drop"])
def test_a_shard_that_restarts_at_any_step_is_staged_again(tmp_path, change):
    method, fields = CHANGES[change]
    for step in range(12):
        world, numbers = prepared(tmp_path / str(step)), itertools.count()

        def restart(name, world=world, numbers=numbers, step=step):
            if name.endswith(SHARD_STEPS) and next(numbers) == step:
                world.shards[1].staged = None

        world.on_step = restart
        assert world.change(method, **fields).done
        world.check_shards_follow()
        assert world.state()[0] == 2


def test_a_shard_that_keeps_restarting_is_no_missing_table(tmp_path):
    world = prepared(tmp_path)
    world.on_step = lambda name: setattr(world.shards[1], "staged", None)
    dropping = world.request("drop_table", name="a")
    with pytest.raises(Unanswered, match="keeps losing"):
        world.send(*dropping)
    with pytest.raises(embedps.Unavailable, match="keeps losing") as failure:
        world.change("create_table", spec=table_spec("b"))
    assert not isinstance(failure.value, Unanswered)
    world.on_step = lambda name: None
    assert world.send(*dropping).done
    assert world.state()[:2] == (2, [])
    world.check_shards_follow()


def test_a_shard_that_lost_the_last_change_gets_it_before_it_writes_a_checkpoint(tmp_path):
    world = prepared(tmp_path)
    world.shards[0] = type(world.shards[0])()
    world.on_step = lambda name: name == "WriteCheckpoint" and world.check_shards_follow()
    world.change("create_checkpoint", name="later")


def test_once_a_checkpoint_may_exist_no_repeat_is_refused(tmp_path):
    world = prepared(tmp_path)
    writing, renamed = world.request("create_checkpoint", name="new"), []

    def fail_after_the_rename(name):
        if renamed or name == "after rename":
            renamed.append(name)
            raise OSError(errno.EIO, "Input/output error")

    world.on_step = fail_after_the_rename
    for _ in range(2):
        with pytest.raises(Unanswered):
            world.send(*writing)
    with pytest.raises(StorageUnavailable):
        world.change("create_checkpoint", name="other")
    world.on_step = lambda name: None
    assert world.send(*writing).checkpoint.rows == 10
    assert world.sent.count("WriteCheckpoint") == 2


def test_a_repeated_deletion_spares_a_later_checkpoint_of_that_name(tmp_path):
    world = prepared(tmp_path)
    deleting = world.request("delete_checkpoint", name="saved")

    def die_when_it_is_gone(name):
        if name == "after remove":
            raise Died

    world.on_step = die_when_it_is_gone
    with pytest.raises(Died):
        world.send(*deleting)
    world.on_step = lambda name: None
    world.start_coordinator()
    world.change("create_checkpoint", name="saved", metadata='{"later": 1}')
    assert world.send(*deleting).done
    assert world.state()[2] == {"saved": ('{"later": 1}', 2)}


def test_one_seed_gives_the_same_files(tmp_path):
    first, second = (prepared(tmp_path / name).folder for name in "ab")
    for name in ("coordinator/catalog", "checkpoints/saved/embedps-manifest"):
        assert (first / name).read_bytes() == (second / name).read_bytes()
