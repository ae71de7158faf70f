"""One training under each framework, for a plain model or a converted one."""

import lightning
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.support.plain_models import MAX_NORM, batches, loss_of, optimizer_of


class Automatic(lightning.LightningModule):
    def __init__(self, model, make_optimizer=optimizer_of):
        super().__init__()
        self.model, self._make_optimizer = model, make_optimizer

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def validation_step(self, batch):
        self.log("loss", loss_of(self.model, batch), batch_size=1)

    def configure_optimizers(self):
        optimizer = self._make_optimizer(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Manual(Automatic):
    def __init__(self, model):
        super().__init__(model)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=bool(batch_idx % 2)):
            self.manual_backward(loss_of(self.model, batch))
        if batch_idx % 2:
            self.clip_gradients(optimizer, MAX_NORM, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()


def loader(count=8, rank=0, ranks=1):
    return DataLoader([[each[rank::ranks] for each in batch] for batch in batches(count)], None)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "enable_checkpointing": False,
        "use_distributed_sampler": False,
    }
    return lightning.Trainer(**quiet | usual | options)


def under_accelerate(model, data, accelerator=None, **options):
    accelerator = accelerator or Accelerator(cpu=True, gradient_accumulation_steps=2, **options)
    optimizer = optimizer_of(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return accelerator
