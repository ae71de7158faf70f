"""One of two ranks, which runs every scenario and saves what it saw. Arguments: ADDRESS FOLDER RANK."""

import contextlib
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import embedps
import embedps.torch as et
from embedps import optim
from embedps.torch import _pushes
from tests.support.freezing import freeze
from tests.support.torch_twins import OPTIMIZERS, batch, loss_of, our_model
from tests.support.waiting import wait_until

STEPS = 20
OVERFLOW_STEP = 3
MAX_NORM = 0.05


def half(step):
    return [each.chunk(2)[dist.get_rank()] for each in batch(step)]


def wrapped(client, name):
    model = DistributedDataParallel(our_model(client.table(name)))
    return model, OPTIMIZERS["adagrad"][1](model.parameters()), et.SparseOptimizer(model)


def unit(client, name):
    return et.Embedding(client.create_table(name, 1, 100, optimizer=optim.SGD(1), initializer="zeros"))


def read(module, *ids):
    return module.table.get(ids, insert=False)[:, 0].tolist()


def halves(client):
    model, dense, sparse = wrapped(client, "halves")
    for step in range(STEPS):
        loss_of(model, *half(step)).backward()
        dense.step()
        sparse.step()
        model.zero_grad()
    return model.module.head.weight.detach()


def accumulated_and_clipped(client):
    model, dense, sparse = wrapped(client, "accumulated_and_clipped")
    norms = []
    for step in range(STEPS):
        for index, piece in enumerate(zip(*[each.chunk(2) for each in half(step)], strict=True)):
            with contextlib.nullcontext() if index else model.no_sync():
                (loss_of(model, *piece) / 2).backward()
        if dist.get_rank() == 0:
            assert sparse.param_groups[0]["lr"] == 0.1
        norms.append(clip_grad_norm_([*model.parameters(), *sparse.parameters()], MAX_NORM))
        for optimizer in (dense, sparse):
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(norms)


def overflow(client):
    """Only a row's gradient overflows, and on one rank, so DDP's own all-reduce tells the other nothing."""
    model, _, sparse = wrapped(client, "overflow")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    def spoil(_module, _input, output):
        if (step, dist.get_rank()) == (OVERFLOW_STEP, 1):
            output.register_hook(lambda gradient: gradient * torch.inf)

    model.module.single.register_forward_hook(spoil)
    for step in range(STEPS):
        scaler.scale(loss_of(model, *half(step))).backward()
        scaler.step(sparse)
        scaler.update()
        model.zero_grad()
    return scaler.get_scale()


def no_ids(client):
    """Rank 1 looks up nothing, then skips the module. The table is all that the model has to train."""
    module = et.Embedding(client.table("no_ids"))
    model, sparse = DistributedDataParallel(module), et.SparseOptimizer(module)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(STEPS):
        ids = batch(step)[1][: 0 if dist.get_rank() else None]
        if step < STEPS // 2:
            scaler.scale(model(ids).square().sum()).backward()
        else:
            loss = scaler.scale(
                module(ids).square().sum() if len(ids) else torch.zeros((), requires_grad=True)
            )
            with model.no_sync():
                loss.backward()
        scaler.unscale_(sparse)
        clip_grad_norm_(sparse.parameters(), 1)
        scaler.step(sparse)
        scaler.update()


def not_in_sync(client):
    module = unit(client, "not_in_sync")
    sparse = et.SparseOptimizer(module, sync=False)
    for _ in range(1 + dist.get_rank()):
        module(torch.tensor([1])).sum().backward()
        sparse.step()
    dist.barrier()
    return read(module, 1)


def refusal_of(step):
    try:
        step()
    except embedps.Error as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def infinity(client):
    module = unit(client, "infinity")
    (module(torch.arange(8)).sum() * (torch.inf if dist.get_rank() else 1)).backward()
    return refusal_of(et.SparseOptimizer(module).step), read(module, *range(8))


def other_tables(client):
    return refusal_of(et.SparseOptimizer(unit(client, f"own{dist.get_rank()}")).step)


def frozen_shard(client):
    unit(client, "frozen_shard")
    shard = client.status().shards[1].pid
    with embedps.connect(client.address, timeout=1) as impatient:
        module = et.Embedding(impatient.table("frozen_shard"))
        sparse = et.SparseOptimizer(module)
        module(torch.arange(8)).sum().backward()
        dist.barrier()
        freeze(shard)
        try:
            refusal = refusal_of(sparse.step)
        finally:
            os.kill(shard, signal.SIGCONT)
        sparse.step()
        return refusal, read(module, *range(8))


def freezing(client):
    """The table is frozen before both ranks' pushes, and then between them."""
    module, seen = unit(client, "freezing"), []
    sparse, push = et.SparseOptimizer(module), _pushes.push_sparse

    def freeze_first(*arguments, **options):
        _pushes.push_sparse = push
        wait_until(lambda: any(read(module, *range(8))))
        module.table.alter(trainable=False)
        return push(*arguments, **options)

    for between in (False, True):
        module.table.alter(trainable=True)
        dist.barrier()
        module(torch.arange(8)).sum().backward()
        dist.barrier()
        if not between:
            module.table.alter(trainable=False)
        elif dist.get_rank():
            _pushes.push_sparse = freeze_first
        seen.append((refusal_of(sparse.step), read(module, *range(8))))
        dist.barrier()
    return seen


def stale(client):
    """Rank 1 is slow to push, and rank 0 alone saves. Then a shard is silent for a while."""
    unit(client, "stale")
    shard, push = client.status().shards[1].pid, _pushes.push_sparse
    with embedps.connect(client.address, timeout=2) as impatient:
        module = et.Embedding(impatient.table("stale"))
        sparse = et.SparseOptimizer(module, staleness=2)
        outputs = [module(torch.arange(8)) for _ in range(5)]

        def step():
            outputs.pop().sum().backward()
            sparse.step()

        def once_rank_0_has_pushed(*arguments, **options):
            wait_until(lambda: any(read(module, *range(8))))
            return push(*arguments, **options)

        _pushes.push_sparse = once_rank_0_has_pushed if dist.get_rank() else push
        step()
        step()
        saved = None if dist.get_rank() else module.table.export().values[:, 0].tolist()
        dist.barrier()
        _pushes.push_sparse = push
        freeze(shard)
        try:
            refusals = [refusal_of(step).partition(":")[0] for _ in range(3)]
        finally:
            os.kill(shard, signal.SIGCONT)
        sparse.flush()
        return saved, refusals, read(module, *range(8))


SCENARIOS = [
    halves,
    accumulated_and_clipped,
    overflow,
    no_ids,
    not_in_sync,
    infinity,
    other_tables,
    frozen_shard,
    freezing,
    stale,
]

if __name__ == "__main__":
    address, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    with embedps.connect(address) as connected:
        torch.save({scenario.__name__: scenario(connected) for scenario in SCENARIOS}, folder / f"{rank}.pt")
    dist.destroy_process_group()
