"""The callback wraps `CheckpointIO`, which alone sees every file that Lightning writes, reads and removes."""

import os
import warnings
from functools import partial
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from embedps._api.client import Client
from embedps._api.features import Features
from embedps._api.table import Table
from embedps._core.errors import InvalidArgument
from embedps.torch._rows_checkpoints import KEY, RowsCheckpoints, named_in

_WHAT = "TableCheckpoints"


class TableCheckpoints(Callback):
    """Gives each `.ckpt` a checkpoint of the model's tables.

    Any `ckpt_path` restores it. It is deleted when Lightning removes or replaces the file.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        files = strategy.checkpoint_io
        if type(strategy) not in (SingleDeviceStrategy, DDPStrategy):
            raise InvalidArgument(f"{_WHAT}: expected one device or DDP, got {type(strategy).__name__}")
        if isinstance(files, AsyncCheckpointIO):
            raise InvalidArgument(
                f"{_WHAT}: with AsyncCheckpointIO, old rows could go before the new file is there"
            )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if any(kind.__name__.endswith("WeightAveraging") for kind in type(callback).__mro__):
                raise InvalidArgument(
                    f"{_WHAT}: {type(callback).__name__} would not average the tables' rows"
                )
        strategy.checkpoint_io = _WithRows(files.files if isinstance(files, _WithRows) else files, pl_module)
        for name, value in pl_module.hparams.items():
            if isinstance(value, Client | Table | Features) and value._connection.settings.token:
                warnings.warn(
                    f"{_WHAT}: the hyperparameter {name!r} writes the cluster's token into every checkpoint; "
                    f"use save_hyperparameters(ignore=[{name!r}])",
                    stacklevel=1,
                )


class _WithRows(CheckpointIO):
    def __init__(self, files: CheckpointIO, model: LightningModule) -> None:
        self.files, self._model = files, model

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not _is_lightnings(checkpoint):
            self.files.save_checkpoint(checkpoint, path, storage_options=storage_options)
            return
        rows = RowsCheckpoints(self._model, _WHAT)
        with rows.saving(_absolute(path), _named_in(path), checkpoint["state_dict"]) as saved:
            self.files.save_checkpoint(checkpoint | {KEY: saved}, path, storage_options=storage_options)

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        checkpoint = self.files.load_checkpoint(path, *arguments, **options)
        if KEY in checkpoint:
            RowsCheckpoints(self._model, _WHAT).restore(str(path), checkpoint.pop(KEY))
        elif _is_lightnings(checkpoint):
            warnings.warn(
                f"{_WHAT}: {path} was saved without this callback, so no rows are restored", stacklevel=1
            )
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        names = _named_in(path)
        self.files.remove_checkpoint(path)
        RowsCheckpoints(self._model, _WHAT).delete(_absolute(path), names)

    def teardown(self) -> None:
        self.files.teardown()


def _is_lightnings(checkpoint: dict[str, Any]) -> bool:
    """Spawned ranks hand their weights back to the first process as a bare state dict."""
    return "state_dict" in checkpoint


def _absolute(path: Any) -> str:
    if "://" in str(path):
        return str(path)
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _named_in(path: Any) -> set[str]:
    return named_in(partial(get_filesystem(path).open, str(path), "rb"))
