"""Training and serving on a GPU, against torch's own embeddings there."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import embedps.torch as et
from tests.support.cuda_twins import KINDS, ours, state, train, twin
from tests.support.torch_twins import DIM, ROWS, assert_close, batch, new_table, rows, start_weight

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def on_gpu(step):
    return [each.cuda() for each in batch(step)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_a_loop_with_accumulation_a_scaler_and_an_overflow(client, kind, precision, max_norm):
    (plain, dense), (model, optimizers) = twin(), ours(client, kind)

    expected = train(plain, dense, batch, precision, max_norm)
    seen = train(model, optimizers, batch, precision, max_norm)

    tolerance = 1e-5 if precision is None else 2e-3
    assert_close(seen, expected, 10 * tolerance)
    assert_close(state(model), state(plain), tolerance)


@pytest.mark.parametrize("ids_on", ["cuda", "cpu", "numpy"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_bags(client, ids_on, mode, deterministic):
    weighted, mode = mode == "weighted", mode.replace("weighted", "sum")
    plain = nn.EmbeddingBag.from_pretrained(start_weight(), freeze=False, mode=mode, padding_idx=3).cuda()
    module = et.EmbeddingBag(new_table(client), mode, padding_idx=3).cuda()
    ids, offsets = torch.arange(50) * 7 % ROWS, torch.tensor([0, 0, 4, 30])
    weights = [torch.linspace(-1, 1, 50, device="cuda", requires_grad=True) for _ in range(2)]
    expected = plain(ids.cuda(), offsets.cuda(), weights[0] if weighted else None)
    expected.square().sum().backward()
    torch.optim.Adagrad(plain.parameters(), 0.1, initial_accumulator_value=0.01).step()

    given = [each.numpy() if ids_on == "numpy" else each.to(ids_on) for each in (ids, offsets)]
    torch.use_deterministic_algorithms(deterministic)
    try:
        output = module(*given, weights[1] if weighted else None)
        output.square().sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    et.SparseOptimizer(module).step()

    assert output.is_cuda == (ids_on != "cpu")
    assert_close([output.cuda(), weights[1].grad], [expected, weights[0].grad], 1e-4)
    assert_close(rows(module.table), plain.weight.cpu())


def test_prefetch_and_staleness_behind_a_loader(client):
    """Each batch has rows of its own, so that being late changes nothing."""
    module = et.Embedding(new_table(client)).cuda()
    plain = nn.Embedding.from_pretrained(start_weight(), freeze=False).cuda()
    sparse = et.SparseOptimizer(module, staleness=2)
    loader = DataLoader(torch.arange(ROWS).repeat_interleave(3), 6, num_workers=2, pin_memory=True)

    for ahead in [module.prefetch(ids.cuda(non_blocking=True)) for ids in loader]:
        module(ahead).square().sum().backward()
        sparse.step()
    sparse.flush()

    (3 * plain.weight.square().sum()).backward()
    torch.optim.Adagrad(plain.parameters(), 0.1, initial_accumulator_value=0.01).step()
    assert_close(rows(module.table), plain.weight.cpu())


@pytest.mark.parametrize("map_location", ["cpu", "cuda"])
def test_save_and_load(client, tmp_path, map_location):
    model, optimizers = ours(client, "converted on the GPU")
    train(model, optimizers, batch)
    et.save(optimizers[0].state_dict(), tmp_path / "run.pt", model)
    train(model, optimizers, batch)
    expected = state(model)

    optimizers[0].load_state_dict(et.load(tmp_path / "run.pt", model, map_location=map_location))
    train(model, optimizers, batch)

    assert_close(state(model), expected)


@pytest.mark.parametrize("kind", ["modules", "converted on the GPU"])
@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"dtype": "int8"}, {"follow": 60}], ids=str)
def test_freeze(client, kind, options):
    (plain, _), (model, _), inputs = twin(), ours(client, kind), tuple(on_gpu(0)[:2])
    expected, tolerance = plain(*inputs), 1e-2 if "dtype" in options else 1e-5

    served = et.freeze(model, **options)

    assert_close(served(*inputs), expected, tolerance)
    assert_close(copy.deepcopy(served).cpu()(*batch(0)[:2]), expected.cpu(), tolerance)
    bags = inputs[1], torch.tensor([0, 0, 5], device="cuda")
    assert_close(served.bag(*bags), plain.bag(*bags), tolerance)
    if "follow" not in options:
        assert_close(torch.export.export(served, inputs).module()(*inputs), expected, tolerance)


def keep_busy():
    """Holds up the current stream for about 50 ms, so that what fails to wait for it comes first."""
    torch.cuda._sleep(100_000_000)


def test_buffers_are_not_used_again_before_the_device_has_read_them(client):
    module, side = et.Embedding(new_table(client)).cuda().requires_grad_(False), torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(side):
            keep_busy()
            outputs = [module(module.prefetch([id]) if id % 2 else [id]) for id in range(ROWS)]
        side.synchronize()
        assert_close(torch.cat(outputs).cpu(), start_weight())


@pytest.mark.parametrize("kind", ["modules", "converted on the GPU"])
def test_forward_on_a_side_stream_and_backward_outside_it(client, kind):
    (plain, dense), (model, optimizers), side = twin(), ours(client, kind), torch.cuda.Stream()
    for each, its_optimizers in ((plain, dense), (model, optimizers)):
        for step in range(4):
            history, target, label = on_gpu(step)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                found = torch.cat([each.bag(history), each.single(target)], 1).tanh()
                found.register_hook(lambda _: keep_busy())
                loss = (each.head(found).squeeze(1) - label).square().mean()
            torch.cuda.current_stream().wait_stream(side)
            loss.backward()
            for optimizer in its_optimizers:
                optimizer.step()
            each.zero_grad()

    assert_close(state(model), state(plain))


@pytest.mark.parametrize("first_use", ["own stream", "other stream"])
def test_a_placeholder_is_ready_for_streams_that_waited_for_its_call(client, first_use):
    (plain, _), (model, _) = twin(), ours(client, "converted on the GPU")
    own, other = torch.cuda.Stream(), torch.cuda.Stream()
    first, second = (own, other) if first_use == "own stream" else (other, own)
    for step in range(4):
        target = on_gpu(step)[1]
        with torch.cuda.stream(own):
            output = model.single(target)
        other.wait_stream(own)
        with torch.cuda.stream(first):
            keep_busy()
            shifted = output + torch.full((DIM,), step, device="cuda")
            early = output.sin()
        with torch.cuda.stream(second):
            late = output.sin()
        torch.cuda.synchronize()

        expected = plain.single(target)
        assert_close([early, late, shifted.clone()], [expected.sin(), expected.sin(), expected + step])


@pytest.mark.parametrize(("backend", "size"), [("nccl", 1), ("gloo", 2), ("nccl", 2)])
def test_ranks_equal_one_process(client, tmp_path, pytestconfig, backend, size):
    command = [sys.executable, "-m", "tests.support.cuda_twins", client.address, tmp_path, backend, str(size)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    ranks = [
        # NCCL lets two ranks share a GPU only if it takes them for two hosts.
        subprocess.Popen(
            [*command, rank], cwd=pytestconfig.rootpath, env=os.environ | loopback | {"NCCL_HOSTID": rank}
        )
        for rank in map(str, range(size))
    ]
    try:
        assert [rank.wait(90) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()

    plain, dense = twin()
    expected = train(plain, dense, batch, max_norm=0.05), state(plain)
    for rank in range(size):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), dict.fromkeys(KINDS, expected))
