"""Dense weights and rows are saved together, and a trainer hears of it when they drift apart."""

import copy
import pickle
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import embedps
import embedps.torch as et
from tests.support.plain_models import Ranker, batches, converted, loss_of, optimizer_of, weights_of
from tests.support.servers import Servers
from tests.support.torch_twins import assert_close, new_table, our_model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address) as connected:
        yield connected


@pytest.fixture
def model(client):
    return converted(Ranker(), client)


def train(model, optimizer, steps):
    for each in batches(6)[steps]:
        loss_of(model, each).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_run_that_goes_back_to_its_file_ends_where_it_did(client, model, tmp_path):
    optimizer = optimizer_of(model)
    train(model, optimizer, slice(3))
    et.save({"optimizer": optimizer.state_dict(), "step": 3}, tmp_path / "run.pt", model)
    train(model, optimizer, slice(3, 6))
    expected = weights_of(model)

    for resumed in (model, converted(Ranker(), client)):
        optimizer, state = optimizer_of(resumed), et.load(tmp_path / "run.pt", resumed)
        optimizer.load_state_dict(state.pop("optimizer"))
        train(resumed, optimizer, slice(3, 6))

        assert state == {"step": 3}
        assert_close(weights_of(resumed), expected, 0)


def test_a_file_loads_on_another_cluster_that_has_the_checkpoints(servers, model, tmp_path):
    train(model, optimizer_of(model), slice(3))
    et.save([1, 2], tmp_path / "run.pt", torch.compile(model, backend="eager"))
    with (
        Servers(3, checkpoint_dir=servers.checkpoint_dir) as others,
        embedps.connect(others.address) as other,
    ):
        resumed = converted(Ranker(), other)

        assert et.load(tmp_path / "run.pt", resumed) == [1, 2]
        assert_close(weights_of(resumed), weights_of(model), 0)


def test_a_checkpoint_goes_with_its_file_and_not_with_a_copy_or_a_rename(client, model, tmp_path):
    def files():
        return sorted(each.metadata["file"].rpartition("/")[2] for each in client.checkpoints())

    for name in ("last.pt", "last.pt", "draft.pt"):
        et.save({}, tmp_path / name, model)
    (tmp_path / "draft.pt").rename(tmp_path / "best.pt")
    shutil.copy(tmp_path / "last.pt", tmp_path / "draft.pt")
    et.save({}, tmp_path / "draft.pt", model)
    assert files() == ["draft.pt", "draft.pt", "last.pt"]
    for name in ("best.pt", "last.pt"):
        et.load(tmp_path / name, model)

    shutil.copy(tmp_path / "last.pt", tmp_path / "copy.pt")
    et.remove(tmp_path / "last.pt", model)
    assert (files(), (tmp_path / "last.pt").exists()) == (["draft.pt", "draft.pt"], False)
    with pytest.raises(embedps.NotFound, match="goes when the file"):
        et.load(tmp_path / "copy.pt", model)


def test_a_save_that_fails_keeps_the_old_file_and_its_rows(client, model, tmp_path):
    et.save({"step": 1}, tmp_path / "run.pt", model)
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        et.save({"step": lambda: 2}, tmp_path / "run.pt", model)
    with pytest.raises(FileNotFoundError):
        et.save({}, tmp_path / "absent" / "run.pt", model)

    assert (et.load(tmp_path / "run.pt", model), len(client.checkpoints())) == ({"step": 1}, 1)


def test_a_file_of_something_else_is_refused_before_any_row_changes(client, model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "plain.pt")
    et.save({}, tmp_path / "run.pt", model)
    train(model, optimizer_of(model), slice(1))
    model.layers[2] = nn.Linear(8, 2)
    before = weights_of(model)
    for name, into, message in [
        ("plain.pt", model, "names no rows"),
        ("run.pt", model, "layers.2.weight"),
        ("run.pt", converted(Ranker(), client, prefix="other."), "to have the tables"),
    ]:
        with pytest.raises(embedps.InvalidArgument, match=message):
            et.load(tmp_path / name, into)

    assert_close(weights_of(model), before, 0)


def test_a_state_dict_alone_warns_when_the_rows_do_not_go_with_it(client, model):
    train(model, optimizer := optimizer_of(model), slice(1))
    best = {key: value.cpu().clone() for key, value in model.state_dict().items()}
    client.checkpoint("best")
    model.load_state_dict(best)
    train(model, optimizer, slice(1, 2))
    with pytest.warns(RuntimeWarning, match="have been trained since"):
        model.load_state_dict(best)
    for table in client.tables():
        client.drop_table(table.name)
    fresh = converted(Ranker(), client)
    with pytest.warns(RuntimeWarning, match="made anew.*rows are not there"):
        fresh.load_state_dict(best)
    client.restore("best")
    fresh.load_state_dict({key: value.bfloat16() for key, value in best.items()})


def test_dense_weights_are_saved_and_loaded_while_a_shard_is_down(servers, model):
    servers.stop_shard(1)
    assert not copy.deepcopy(model).load_state_dict(model.state_dict()).missing_keys


def test_a_trainer_is_warned_once_of_a_restore_under_it(servers, model):
    train(model, optimizer := optimizer_of(model), slice(1))
    with embedps.connect(servers.address) as other:
        other.checkpoint("a")
        other.restore("a", ["biases.1"])

    with pytest.warns(RuntimeWarning, match=r"\['biases.1'\] were restored while"):
        train(model, optimizer, slice(1, 2))
    train(model, optimizer, slice(2, 4))


def test_a_restore_says_that_it_undoes_a_raised_capacity(client):
    table = client.create_table("t", 2, 100)
    client.checkpoint("a")
    with warnings.catch_warnings(action="error"):
        assert client.restore("a").changed == {}
    table.alter(capacity=500)

    with pytest.warns(UserWarning, match="table 't': now capacity is 100, not 500") as caught:
        assert client.restore("a").changed == {"t": "capacity is 100, not 500"}
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_converted", [False, True])
def test_distributed_checkpoint_saves_and_loads_the_model_and_its_optimizer(client, tmp_path, is_converted):
    def build():
        model = converted(Ranker(), client) if is_converted else our_model(table)
        return model, optimizer_of(model)

    table = new_table(client)
    model, optimizer = build()
    for number, group in enumerate(optimizer.param_groups):
        group["lr"] = number / 8
    next(each for each in model.parameters() if each.ndim == 2).data += 1
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)

    fresh, fresh_optimizer = build()
    dcp.load(
        state := dict(zip("mo", get_state_dict(fresh, fresh_optimizer), strict=True)), checkpoint_id=tmp_path
    )
    set_state_dict(fresh, fresh_optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])

    assert_close(fresh.state_dict(), model.state_dict(), 0)
    assert_close(*[[group["lr"] for group in each.param_groups] for each in (fresh_optimizer, optimizer)])


def test_distributed_checkpoint_takes_a_sparse_optimizer_beside_a_dense_one(client):
    model = our_model(new_table(client))
    _, state = get_state_dict(model, [torch.optim.Adam(model.parameters()), et.SparseOptimizer(model)])
    assert [group.get("table") for group in state["param_groups"]] == [None, "items"]
