"""One of two ranks, which trains a converted model and its twin in each way. Arguments: ADDRESS FOLDER."""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.nn.parallel import DistributedDataParallel

import embedps
import embedps.torch as et
from embedps.lightning import TableCheckpoints
from tests.support.framework_runs import Automatic, Manual, loader, trainer, under_accelerate
from tests.support.plain_models import MAX_NORM, Ranker, converted, loss_of, optimizer_of, weights_of
from tests.support.torch_twins import batch, new_table, our_model, rows, torch_model
from tests.support.torch_twins import loss_of as small_loss_of

RANK = int(os.environ.get("RANK", "0"))


def two_ranks(**options):
    return trainer(strategy="ddp", devices=2, plugins=[TorchElasticEnvironment()], **options)


def plain_loop(model, is_ours):
    """Under a scaler, compiled, and by way of a file."""
    wrapped = torch.compile(DistributedDataParallel(model, gradient_as_bucket_view=True), backend="aot_eager")
    optimizer, scaler, listed = (
        optimizer_of(model),
        torch.amp.GradScaler("cpu", 64.0),
        list(model.parameters()),
    )
    for step, each in enumerate(loader(6, RANK, 2)):
        scaler.scale(loss_of(wrapped, each) * (torch.inf if (step, RANK) == (2, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(listed, MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if is_ours and step == 3:
            et.save({}, FOLDER / "run.pt", wrapped)
            et.load(FOLDER / "run.pt", wrapped)


def automatic(model, is_ours):
    """Ours is resumed after its first epoch, when its rows have been trained further."""
    options = {"gradient_clip_val": MAX_NORM, "accumulate_grad_batches": 2}
    if is_ours:
        every = ModelCheckpoint(FOLDER, "{epoch}", save_top_k=-1)
        first = two_ranks(callbacks=[TableCheckpoints(), every], enable_checkpointing=True, **options)
        first.fit(Automatic(model), loader(8, RANK, 2))
    resumed = two_ranks(callbacks=[TableCheckpoints()] * is_ours, **options)
    resumed.fit(Automatic(model), loader(8, RANK, 2), ckpt_path=FOLDER / "epoch=0.ckpt" if is_ours else None)


def manual(model, is_ours):
    two_ranks().fit(Manual(model), loader(8, RANK, 2))


def accelerate(model, is_ours):
    assert under_accelerate(model, loader(8, RANK, 2)).num_processes == 2


def own_modules_clipped_by_their_groups(client):
    table = new_table(client) if RANK == 0 else None
    dist.barrier()
    ours, theirs = our_model(table := client.table("items")), torch_model()
    sparse, plain = et.SparseOptimizer(ours), optimizer_of(theirs)
    small_loss_of(ours, *(each[RANK::2] for each in batch(0))).backward()
    torch.nn.utils.clip_grad_norm_(sparse.param_groups[0]["params"], MAX_NORM)
    sparse.step()
    small_loss_of(theirs, *batch(0)).backward()
    torch.nn.utils.clip_grad_norm_(theirs.bag.weight, MAX_NORM)
    plain.step()
    return rows(table), theirs.bag.weight.detach()


if __name__ == "__main__":
    FOLDER, seen = Path(sys.argv[2]), {}
    torch.set_num_threads(1)
    warnings.simplefilter("error", RuntimeWarning)
    dist.init_process_group("gloo", (FOLDER / "store").as_uri(), world_size=2, rank=RANK)
    with embedps.connect(sys.argv[1]) as connected:
        for train in (plain_loop, automatic, manual, accelerate):
            twins = converted(Ranker(), connected, prefix=f"{train.__name__}."), Ranker()
            for twin in twins:
                train(twin, twin is twins[0])
            seen[train.__name__] = list(map(weights_of, twins))
        seen["own_modules_clipped_by_their_groups"] = own_modules_clipped_by_their_groups(connected)
    torch.save(seen, FOLDER / f"{RANK}.pt")
    dist.destroy_process_group()
