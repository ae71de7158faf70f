"""Saving and loading a model's dense weights and its rows together."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from embedps._core.errors import InvalidArgument
from embedps._core.files import drafted
from embedps.torch._ranks import has_ranks
from embedps.torch._rows_checkpoints import KEY, RowsCheckpoints, named_in

_Path = str | os.PathLike[str]


def save(state: Any, path: _Path, model: nn.Module) -> None:
    """`torch.save(state, path)`, with the model's state and a new checkpoint of its tables.

    The file appears whole, after that checkpoint. If it replaces another, that one's checkpoint is deleted.
    With several ranks, rank 0 does it all, and the others may call this too.
    """
    rows, file = RowsCheckpoints(model, "save"), _absolute(path)
    if has_ranks() and dist.get_rank() != 0:
        return
    is_dict = isinstance(state, dict) and KEY not in state
    whole = copy.copy(state) if is_dict else {}
    replaced, model_state = named_in(lambda: file.open("rb")), unwrapped(model).state_dict()
    with rows.saving(str(file), replaced, model_state) as saved, drafted(file) as draft:
        whole[KEY] = saved if is_dict else saved | {"state": state}
        torch.save(whole, draft)


def load(path: _Path, model: nn.Module, *, map_location: Any = "cpu", weights_only: bool = True) -> Any:
    """Bring the model's dense weights and its tables back to that file, and return the state saved in it.

    It also takes a Lightning checkpoint from `TableCheckpoints`. With several ranks, all call it.
    """
    rows, own = RowsCheckpoints(model, "load"), unwrapped(model)
    if has_ranks():
        # Rank 0 may still be writing it.
        dist.barrier()
    whole = torch.load(path, map_location, weights_only=weights_only)
    if not isinstance(whole, dict) or KEY not in whole:
        raise InvalidArgument(f"load: expected a file from embedps.torch.save, but {path} names no rows")
    saved = whole.pop(KEY)
    _check_fits(saved["model"], own.state_dict(), path)
    rows.restore(str(path), saved)
    own.load_state_dict(saved["model"])
    if has_ranks():
        dist.barrier()
    return saved.get("state", whole)


def remove(path: _Path, model: nn.Module) -> None:
    """Delete a file from `save`, and its checkpoint of the tables."""
    rows, file = RowsCheckpoints(model, "remove"), _absolute(path)
    if not has_ranks() or dist.get_rank() == 0:
        names = named_in(lambda: file.open("rb"))
        file.unlink()
        rows.delete(str(file), names)


def _absolute(path: _Path) -> Path:
    """A link stays itself."""
    return Path(path).parent.resolve() / Path(path).name


def unwrapped(model: Any) -> nn.Module:
    """So that a file loads with or without these wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"expected a model, got {type(model).__name__}")
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _check_fits(saved: dict[str, Any], own: dict[str, Any], path: _Path) -> None:
    """Before any row is replaced."""

    def shape(state: dict[str, Any], key: str) -> Any:
        return None if key.endswith("_extra_state") else getattr(state[key], "shape", None)

    odd = sorted(saved.keys() ^ own.keys()) or [key for key in own if shape(own, key) != shape(saved, key)]
    if odd:
        raise InvalidArgument(
            f"load: {path} is of another model: it differs in {odd[:5]}; nothing was changed"
        )
