"""Two real ranks, against one process that trains torch's own embedding on the whole batch."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import embedps
from tests.support.torch_rank import MAX_NORM, OVERFLOW_STEP, STEPS
from tests.support.torch_twins import (
    OPTIMIZERS,
    assert_close,
    batch,
    loss_of,
    new_table,
    rows,
    start_weight,
    torch_model,
)

adagrad = OPTIMIZERS["adagrad"][1]


@pytest.fixture(scope="module")
def run(cluster, tmp_path_factory, pytestconfig):
    """`seen` has what each rank returned from each scenario, and `rows` the tables that they left."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.support.torch_rank", cluster.address, folder]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with embedps.connect(cluster.address) as client:
        tables = [
            new_table(client, name) for name in ("halves", "accumulated_and_clipped", "overflow", "no_ids")
        ]
        ranks = [
            subprocess.Popen([*command, rank], cwd=pytestconfig.rootpath, env=environment) for rank in "01"
        ]
        try:
            assert [rank.wait(120) for rank in ranks] == [0, 0]
            results = [torch.load(folder / f"{rank}.pt") for rank in "01"]
            seen = {name: [each[name] for each in results] for name in results[0]}
            return SimpleNamespace(seen=seen, rows={table.name: rows(table) for table in tables})
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
            for table in client.tables():
                client.drop_table(table.name)


def alone(model, optimizer, steps=range(STEPS), max_norm=torch.inf):
    norms = []
    for step in steps:
        loss_of(model, *batch(step)).backward()
        norms.append(clip_grad_norm_(model.parameters(), max_norm))
        optimizer.step()
        model.zero_grad()
    return torch.stack(norms)


def test_two_halves_equal_the_whole_batch(run):
    model = torch_model()
    alone(model, adagrad(model.parameters()))

    assert_close(run.rows["halves"], model.bag.weight.detach())
    assert_close(run.seen["halves"], [model.head.weight.detach()] * 2)


def test_accumulating_and_clipping_equal_the_whole_batch(run):
    model = torch_model()
    norms = alone(model, adagrad(model.parameters()), max_norm=MAX_NORM)

    assert norms.min() > MAX_NORM
    assert_close(run.seen["accumulated_and_clipped"], [norms] * 2)
    assert_close(run.rows["accumulated_and_clipped"], model.bag.weight.detach())


def test_all_ranks_skip_an_overflow_on_one_and_lower_their_scales(run):
    model = torch_model()
    alone(model, adagrad([model.bag.weight]), [step for step in range(STEPS) if step != OVERFLOW_STEP])

    assert run.seen["overflow"] == [512, 512]
    assert_close(run.rows["overflow"], model.bag.weight.detach())


def test_a_rank_without_ids_counts_as_zeros(run):
    weight = nn.Parameter(start_weight())
    optimizer = adagrad([weight])
    for step in range(STEPS):
        (weight[batch(step)[1]].square().sum() / 2).backward()
        clip_grad_norm_([weight], 1)
        optimizer.step()
        optimizer.zero_grad()

    assert_close(run.rows["no_ids"], weight.detach())


def test_without_sync_each_rank_pushes_whole_gradients_at_its_own_pace(run):
    assert run.seen["not_in_sync"] == [[-3], [-3]]


def test_an_infinity_without_a_scaler_is_refused_on_all_ranks(run):
    for refusal, values in run.seen["infinity"]:
        assert refusal.startswith("InvalidArgument")
        assert "on rank 1" in refusal
        assert values == [0] * 8


def test_ranks_with_different_tables_are_told_so(run):
    assert ["same tables" in refusal for refusal in run.seen["other_tables"]] == [True, True]


def test_a_failed_step_fails_on_all_ranks_and_the_next_finishes_it(run):
    for refusal, values in run.seen["frozen_shard"]:
        assert refusal.startswith("Unavailable")
        assert values == [-1] * 8


def test_a_step_that_meets_a_freeze_is_applied_by_all_ranks_or_none(run):
    for (refusal, values), between in run.seen["freezing"]:
        assert refusal.startswith("InvalidArgument")
        assert (refusal.endswith("nothing was changed"), values) == (True, [0] * 8)
        assert between == ("no error", [-1] * 8)


def test_with_staleness_one_rank_saves_the_steps_of_all_and_all_raise_at_one_step(run):
    assert [saved for saved, _, _ in run.seen["stale"]] == [[-2] * 8, None]
    for _, refusals, values in run.seen["stale"]:
        assert (refusals, values) == (["no error", "no error", "Unavailable"], [-5] * 8)
