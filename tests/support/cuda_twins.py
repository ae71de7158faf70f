"""The twins on a GPU, and their loop. As a program, one rank. Arguments: ADDRESS FOLDER BACKEND SIZE RANK."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import embedps
import embedps.torch as et
from tests.support.torch_twins import OPTIMIZERS, batch, loss_of, our_model, rows, torch_model

KINDS = ["modules", "combined modules", "converted on the host", "converted on the GPU"]
STEPS, OVERFLOW_STEP = 8, 3
of_tables, of_weights = OPTIMIZERS["adagrad"]


def twin():
    model = torch_model().cuda()
    return model, [of_weights(model.parameters())]


def ours(client, kind):
    model = torch_model().to("cuda" if kind == "converted on the GPU" else "cpu")
    model = et.convert(model, client, optimizer=of_tables, prefix=f"{KINDS.index(kind)}.")
    model = (our_model(model.bag.table) if "modules" in kind else model).cuda()
    optimizers = [of_weights(model.parameters()), et.SparseOptimizer(model)]
    return model, optimizers if kind == "modules" else [et.CombinedOptimizer(*optimizers)]


def state(model):
    weight = rows(model.bag.table) if hasattr(model.bag, "table") else model.bag.weight
    return [each.detach().cpu() for each in (weight, *model.head.parameters())]


def train(model, optimizers, batch_of, precision=None, max_norm=None):
    """Returns the gradients' norms, if it clips, and the last scale."""
    scaler, norms = torch.amp.GradScaler(init_scale=256, growth_interval=2), []
    for step in range(STEPS):
        for piece in zip(*[each.cuda().chunk(2) for each in batch_of(step)], strict=True):
            with torch.autocast("cuda", precision, enabled=precision is not None):
                loss = loss_of(model, *piece) * (torch.inf if step == OVERFLOW_STEP else 0.5)
            scaler.scale(loss).backward()
        # The host must wait for the scaler's factor, however far the device lags.
        torch.cuda._sleep(20_000_000)
        if max_norm is not None:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            leaves = [each for sparse in optimizers[1:] for each in sparse.parameters()]
            norm = clip_grad_norm_([*model.parameters(), *leaves], max_norm)
            norms += [] if step == OVERFLOW_STEP else [norm.item()]
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return norms, scaler.get_scale()


def as_rank(client, kind):
    def share(step):
        return [each.chunk(dist.get_world_size())[dist.get_rank()] for each in batch(step)]

    model, optimizers = ours(client, kind)
    return train(DistributedDataParallel(model), optimizers, share, max_norm=0.05), state(model)


if __name__ == "__main__":
    address, folder, backend, size, rank = sys.argv[1:]
    store = Path(folder, "store").as_uri()
    dist.init_process_group(backend, store, timedelta(seconds=60), int(size), int(rank))
    with embedps.connect(address) as connected:
        torch.save({kind: as_rank(connected, kind) for kind in KINDS}, Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()
