"""What `convert` keeps, what it refuses, and how its tables come to be."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import embedps
import embedps.torch as et
from embedps import init, optim
from embedps.torch import _convert, _new_tables
from tests.support.plain_models import (
    ROWS,
    Ranker,
    assert_same_weights,
    batches,
    calls_for_rows,
    converted,
    loss_of,
    optimizer_of,
    weights_of,
)
from tests.support.torch_twins import assert_close, needs_torchscript


def names(client):
    return [table.name for table in client.tables()]


def test_tables_are_named_by_path_and_small_or_shared_modules_get_none(client):
    model = Ranker()
    model.again, model.small = model.fields[2], nn.Embedding(3, 2)

    assert converted(model, client, prefix="a.", min_rows=4) is model

    assert names(client) == [f"a.{kind}.{i}" for kind in ("biases", "fields") for i in range(3)]
    assert (model.again is model.fields[2], type(model.small)) == (True, nn.Embedding)
    assert model.history.table == model.fields[0].table
    bag, padded = model.history, model.fields[2]
    assert (bag.mode, bag.num_embeddings, bag.embedding_dim, padded.padding_idx) == ("mean", ROWS, 4, 2)
    with pytest.raises(AttributeError, match=r"no weight.*read_weight"):
        padded.weight.device  # noqa: B018


@pytest.mark.usefixtures("either_way")
def test_a_step_with_forward_unchanged_is_one_lookup_and_one_push_per_shard(client):
    model = converted(Ranker(), client)
    optimizer, before = optimizer_of(model), calls_for_rows(client)

    loss_of(model, batches(1)[0]).backward()
    optimizer.step()

    assert (np.array(calls_for_rows(client)) - before).tolist() == [[1, 1]] * 2


def test_an_embedding_by_itself_is_replaced_and_needs_a_name(client):
    plain = nn.Embedding(5, 2)
    with pytest.raises(embedps.InvalidArgument, match="prefix"):
        converted(plain, client)

    ours = converted(plain, client, prefix="words")

    assert torch.equal(ours(torch.tensor([[4, 0]])), plain(torch.tensor([[4, 0]])))
    with pytest.raises(IndexError, match="0 to 4, got 5"):
        ours(torch.tensor([5]))


def test_with_a_capacity_any_id_gets_a_row_like_the_others_and_padding_stays_zero(client):
    plain = nn.Sequential(nn.Embedding(50, 64, padding_idx=0))
    plain[0].weight.data *= 0.01
    model = converted(copy.deepcopy(plain), client, capacity=200)

    fresh = [model(torch.arange(2**62 + i, 2**62 + i + 50)) for i in range(0, 1000, 50)]

    assert torch.cat(fresh).std().item() == pytest.approx(0.01, rel=0.1)
    assert not model(torch.tensor([0])).any()


def test_a_model_on_the_meta_device_never_holds_its_weights(client):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**10, 64, padding_idx=1), nn.Linear(64, 1))

    model = converted(model, client, capacity=1000).to_empty(device="cpu")
    rows = model[0](torch.arange(10**9, 10**9 + 200))

    assert (model[0].table.spec.initializer, model[0].anchor.item()) == (init.Normal(0, 1), 0)
    assert rows.std().item() == pytest.approx(1, rel=0.05)
    assert not model[0](torch.tensor([1])).any()


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def tied_to_a_linear():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    model[1].weight = model[0].weight
    return model


def test_a_ttl_for_a_frozen_weight_is_refused(client):
    model = nn.ModuleDict({"fine": nn.Embedding(4, 2), "odd": nn.Embedding.from_pretrained(torch.ones(4, 2))})

    with pytest.raises(embedps.InvalidArgument, match="'odd' is frozen"):
        converted(model, client, ttl=60)
    assert client.tables() == []


def with_a_hook(on_weight):
    module = nn.Embedding(4, 2)
    module.weight.register_hook(print) if on_weight else module.register_forward_hook(print)
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (tied_to_a_linear, r"'odd.0'.*tied to 'odd.1.weight'"),
        (lambda: nn.Embedding(4, 2, max_norm=1), "'odd'.*max_norm"),
        (lambda: nn.EmbeddingBag(4, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: Scaled(4, 2), "a Scaled has code of its own"),
        (lambda: parametrizations.weight_norm(nn.Embedding(4, 2)), "ParametrizedEmbedding"),
        (lambda: with_a_hook(False), "it has hooks"),
        (lambda: with_a_hook(True), "weight has hooks"),
        (lambda: nn.Embedding(4, 2).double(), "float64"),
        (lambda: nn.Embedding.from_pretrained(torch.full((4, 2), torch.nan)), "finite"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name_and_nothing_changes(client, build, message):
    model = nn.ModuleDict({"fine": nn.Embedding(4, 2), "odd": build()})

    with pytest.raises(embedps.InvalidArgument, match=message):
        converted(model, client)

    assert (type(model["fine"]), names(client)) == (nn.Embedding, [])


def test_bad_arguments_and_too_little_room_change_nothing(client):
    model = Ranker()
    for options, error, message in [
        ({"capacity": 10}, embedps.CapacityExceeded, "rows"),
        ({"index_num": 10}, embedps.InvalidArgument, "table options"),
        ({"optimizer": torch.optim.SGD}, embedps.InvalidArgument, "embedps.optim"),
        ({"min_rows": 100}, embedps.InvalidArgument, "found no"),
        ({"prefix": "a/"}, embedps.InvalidArgument, "slashes"),
    ]:
        with pytest.raises(error, match=message):
            converted(model, client, **options)
    assert (type(model.history), names(client)) == (nn.EmbeddingBag, [])


def test_a_table_that_exists_is_left_alone(client):
    first = converted(nn.Sequential(nn.Embedding(4, 2)), client)
    first[0].table.put([1], 7.0)

    with pytest.warns(UserWarning, match="stays as it is: optimizer is Adagrad"):
        second = converted(nn.Sequential(nn.Embedding(4, 2)), client, optimizer=optim.SGD(1))

    assert second(torch.tensor(1)).tolist() == [7, 7]
    with pytest.raises(embedps.AlreadyExists, match="another prefix"):
        converted(nn.Sequential(nn.Embedding(5, 2)), client)


@pytest.mark.parametrize("patience", [10, 0], ids=["they wait", "they all try"])
def test_of_ranks_that_convert_at_once_one_gives_all_the_weights(cluster, client, monkeypatch, patience):
    monkeypatch.setattr(_new_tables, "_PATIENCE_SECONDS", patience)

    def rank(number):
        model = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.full((9, 2), float(number))) for _ in range(3)
        )
        with embedps.connect(cluster.address) as own:
            return (
                torch.stack([et.read_weight(each.table) for each in converted(model, own)]).unique().tolist()
            )

    with ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(rank, range(1, 5)))

    assert (len(seen[0]), seen, names(client)) == (1, [seen[0]] * 4, ["0", "1", "2"])
    assert seen[0] != [0]


def test_a_rank_that_died_halfway_leaves_no_table_and_the_next_one_tidies_up(client, monkeypatch):
    monkeypatch.setattr(_new_tables, "_PATIENCE_SECONDS", 0.2)
    loads = [et.load_weight] * 2
    with monkeypatch.context() as dying:
        dying.setattr(_new_tables, "_drop", lambda *_: None)
        dying.setattr(_convert, "load_weight", lambda *arguments: loads.pop()(*arguments))
        with pytest.raises(IndexError):
            converted(Ranker(), client)
    assert {name[:6] for name in names(client)} == {"draft-"}

    assert_same_weights(converted(Ranker(), client), Ranker())
    assert len(names(client)) == 6


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_of_a_model_and_its_optimizer_trains_as_the_original_would(client, duplicate):
    model, theirs = converted(Ranker(), client), Ranker()
    ours, optimizer = duplicate((model, optimizer_of(model)))

    for each, its_optimizer in ((ours, optimizer), (theirs, optimizer_of(theirs))):
        loss_of(each, batches(1)[0]).backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        its_optimizer.step()

    assert_same_weights(ours, theirs)


def test_the_plain_models_state_loads_into_the_converted_one(client):
    ours, trained = converted(Ranker(), client), Ranker()
    for parameter in trained.parameters():
        parameter.data += 1

    ours.load_state_dict(trained.state_dict())

    assert_same_weights(ours, trained)


def test_frozen_modules_stay_frozen_until_they_are_thawed(client):
    ours, theirs = Ranker(), Ranker()
    for model in (ours, theirs):
        model.biases[0].requires_grad_(False)
    converted(ours, client)
    for model in (ours, theirs):
        optimizer, first = optimizer_of(model), weights_of(model)["biases.0.weight"]
        for step, batch in enumerate(batches(4)):
            assert torch.equal(weights_of(model)["biases.0.weight"], first) == (step < 3)
            model.biases[0].requires_grad_(step >= 2)
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_same_weights(ours, theirs)


@pytest.mark.usefixtures("either_way")
def test_outputs_have_the_models_dtype_and_a_jagged_inputs_form(client):
    theirs = Ranker().bfloat16()
    ours, (batch,) = converted(copy.deepcopy(theirs), client), batches(1)
    jagged = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([3])], layout=torch.jagged)

    loss_of(ours, batch).backward()

    torch.testing.assert_close(ours(*batch[:2]), theirs(*batch[:2]), atol=0.1, rtol=0.02)
    for model in (ours.float(), theirs.float()):
        model.fields[1](jagged).values().sum().backward()
    assert_close(ours.fields[1](jagged).unbind(), theirs.fields[1](jagged).unbind())


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda model, ids: torch.jit.trace(model, ids), id="jit", marks=needs_torchscript),
        pytest.param(lambda model, ids: torch.export.export(model, (ids,), strict=False), id="export"),
    ],
)
def test_tracing_is_refused_and_points_to_the_way(client, trace, is_converted):
    model = converted(nn.Sequential(nn.Embedding(4, 2)), client)
    with pytest.raises(embedps.InvalidArgument, match="freeze"):
        trace(model if is_converted else et.Embedding(model[0].table), torch.tensor([1]))
