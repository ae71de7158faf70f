"""TorchRec's own models, collections and batches."""

import copy

import numpy as np
import pytest
import torch
import torchrec
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import embedps
import embedps.torch as et
from embedps import Feature
from tests.support.plain_models import assert_same_weights, calls_for_rows, converted, optimizer_of
from tests.support.torch_twins import assert_close

ROWS, DIM, SAMPLES = 20, 4, 5
KEYS = ["c", "unused", "a", "b"]


def bags(features=("a", "b"), others=("c",), pooling=PoolingType.SUM, config=None, **options):
    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(ROWS, DIM, "first", feature_names=list(features), **config or {}),
        EmbeddingBagConfig(ROWS, DIM, "second", feature_names=list(others), pooling=pooling),
    ]
    return EmbeddingBagCollection(tables, **options)


def keyed(step, form="lengths", dtype=torch.int64):
    random = torch.Generator().manual_seed(step)
    strides = [2, 1, 3, 2] if form == "inverse indices" else [SAMPLES] * len(KEYS)
    lengths = torch.randint(4, (sum(strides),), generator=random, dtype=torch.int32)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=random, dtype=dtype)
    options = {"lengths": lengths}
    if form == "offsets":
        options = {"offsets": torch.cat([lengths[:1] * 0, lengths.cumsum(0)])}
    if form == "weights":
        options["weights"] = torch.rand(len(ids), generator=random)
    if form == "inverse indices":
        inverse = torch.stack([torch.randint(each, (SAMPLES,), generator=random) for each in strides])
        options |= {
            "stride_per_key_per_rank": [[each] for each in strides],
            "inverse_indices": (KEYS, inverse),
        }
    return KeyedJaggedTensor(KEYS, ids, **options)


def train_both(ours, theirs, output_at, tolerance=1e-5):
    outputs = []
    for model in (ours, theirs):
        optimizer = optimizer_of(model)
        for step in range(5):
            outputs.append(output_at(model, step))
            (outputs[-1] - 1).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert_close([each.clone() for each in outputs[:5]], outputs[5:], tolerance)
    assert_same_weights(ours, theirs, tolerance)


@pytest.mark.parametrize("whole", [True, False], ids=["the model", "the collection first"])
def test_its_dlrm_equals_its_twin_in_one_lookup_and_one_push(client, whole):
    theirs = DLRM(bags(), 3, [8, DIM], [8, 1])
    ours = (
        converted(copy.deepcopy(theirs), client)
        if whole
        else DLRM(converted(collection := bags(), client), 3, [8, DIM], [8, 1])
    )
    if not whole:
        assert isinstance(collection, EmbeddingBagCollection)
        ours.load_state_dict(theirs.state_dict())
    before = np.array(calls_for_rows(client))
    ours(torch.ones(SAMPLES, 3), keyed(0))
    assert (calls_for_rows(client) - before).tolist() == [[1, 0]] * 2

    train_both(ours, theirs, lambda model, step: model(torch.ones(SAMPLES, 3), keyed(step)))


@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({}, {"form": "offsets"}),
        ({}, {"form": "inverse indices"}),
        ({}, {"dtype": torch.int32}),
        ({}, {"form": "weights"}),
        ({"is_weighted": True}, {"form": "weights"}),
        ({"pooling": PoolingType.MEAN}, {}),
        ({"others": ("a", "c")}, {"form": "inverse indices"}),
    ],
    ids=str,
)
def test_every_form_of_collection_and_batch(client, options, batch):
    def output_at(model, step):
        found = model(keyed(step, **batch))
        return torch.cat([found.values(), *torchrec.KeyedTensor.regroup([found], [found.keys()[::-1]])], 1)

    train_both(converted(bags(**options), client), bags(**options), output_at)


def test_a_table_in_float16(client):
    config = {"data_type": torchrec.DataType.FP16}
    assert_close(
        converted(bags(config=config), client)(keyed(0)).values(),
        bags(config=config)(keyed(0)).values(),
        2e-3,
    )


def test_position_weights_are_trained(client):
    def build():
        return FeatureProcessedEmbeddingBagCollection(
            bags(is_weighted=True), PositionWeightedModuleCollection(dict.fromkeys(KEYS, 4))
        )

    train_both(converted(build(), client), build(), lambda model, step: model(keyed(step)).values())


def test_a_collection_of_sequences(client):
    def build():
        torch.manual_seed(0)
        tables = [torchrec.EmbeddingConfig(ROWS, DIM, name, feature_names=[name]) for name in "ab"]
        return torchrec.EmbeddingCollection(tables)

    def output_at(model, step):
        return torch.cat([each.to_padded_dense(3) for each in model(keyed(step)).values()])

    train_both(converted(build(), client), build(), output_at)


def test_on_the_meta_device_rows_start_as_the_config_says(client):
    config = {"weight_init_min": 2.0, "weight_init_max": 3.0}
    model = DLRM(converted(bags(config=config, device=torch.device("meta")), client), 3, [DIM], [2, 1])

    model(torch.ones(SAMPLES, 3), keyed(0)).sum().backward()

    rows = client.table("embedding_bags.first").get_values()
    assert 2 <= rows.min() < rows.max() <= 3
    with pytest.raises(embedps.InvalidArgument, match="init_fn"):
        converted(bags(config={"init_fn": torch.nn.init.ones_}, device=torch.device("meta")), client)


def test_an_optimizer_in_backward_is_refused(client):
    collection = bags()
    apply_optimizer_in_backward(torch.optim.SGD, collection.parameters(), {"lr": 1})
    with pytest.raises(embedps.InvalidArgument, match="optimizer in backward"):
        converted(collection, client)


@pytest.mark.parametrize("form", ["lengths", "offsets", "weights", "inverse indices"])
def test_our_own_collection_reads_a_keyed_batch_as_theirs_does(client, form):
    theirs = bags(is_weighted=form == "weights")
    tables = converted(copy.deepcopy(theirs), client).embedding_bags
    homes = {"a": "first", "b": "first", "c": "second"}
    ours = et.EmbeddingCollection(
        client.features({key: Feature(tables[name].table, "sum") for key, name in homes.items()})
    )

    assert_close(ours(keyed(1, form)), theirs(keyed(1, form)).to_dict())
