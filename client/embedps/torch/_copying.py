"""Copying a model with some modules replaced, so that nothing in the copy leads back to the original."""

import copy
import functools
import gc
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree

from embedps._core.errors import InvalidArgument


def copy_with(model: nn.Module, replacements: dict[nn.Module, nn.Module], what: str) -> Any:
    """Optimizers that it holds become None, and activations leave their graph."""
    # What `deepcopy` takes for copied already.
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    for module in model.modules():
        for value in _pytree.tree_leaves(_own_attributes(module)):
            if isinstance(value, Optimizer):
                memo[id(value)] = None
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    copied = copy.deepcopy(model, memo)
    holders = {id(each) for each in model.modules() if not replacements.keys().isdisjoint(each.modules())}
    for path, module in copied.named_modules():
        for name, value in _own_attributes(module).items():
            if any(id(each) in holders for each in _reached_from(_pytree.tree_leaves(value))):
                raise InvalidArgument(
                    f"{what}: {f'{path}.{name}'.lstrip('.')!r} is a function that would go on calling the "
                    "live model; make it a method, and compile the model or its copy as a whole"
                )
    return copied


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value for name, value in vars(module).items() if not name.startswith("_") or callable(value)
    }


def _reached_from(values: list[Any]) -> Iterator[Any]:
    """A copy shares functions, and so what they hold."""
    seen = set()
    while values:
        if id(value := values.pop()) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, MethodType):
            values += [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            values += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType):
            # An empty cell has no contents.
            values += [each for cell in value.__closure__ or () for each in gc.get_referents(cell)]
            values += value.__defaults__ or ()
