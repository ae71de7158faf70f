"""Putting converted modules in the place of torch's, wherever the model holds those."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from embedps._api.table import Table
from embedps.torch._converted import ConvertedEmbedding, ConvertedEmbeddingBag
from embedps.torch._joint_lookup import JointLookups
from embedps.torch._placeholder import Placeholder, plain

CONVERTED: dict[type, Any] = {nn.Embedding: ConvertedEmbedding, nn.EmbeddingBag: ConvertedEmbeddingBag}


def swap(model: Any, modules: list[Any], tables: dict[Tensor, Table]) -> Any:
    """`tables` is by weight."""
    joint, first, converted = JointLookups(), dict[Tensor, Any](), dict[nn.Module, nn.Module]()
    for module in dict.fromkeys(modules):
        weight = module.weight
        converted[module] = CONVERTED[type(module)](module, tables[weight], joint, first.get(weight))
        first.setdefault(weight, converted[module])
    if model in converted:
        return converted[model]
    for parent in list(model.modules()):
        # Its children are in there, and so are plain lists that name them again.
        _replace_in(vars(parent), converted, set())
        if (
            isinstance(parent, nn.TransformerEncoder)
            and _plain_inputs not in parent._forward_pre_hooks.values()
        ):
            parent.register_forward_pre_hook(_plain_inputs, with_kwargs=True)
    for weight in first:
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(_warn_of_old_weight)
    if _plain_outputs not in model._forward_hooks.values():
        model.register_forward_hook(_plain_outputs)
    return model


def _replace_in(value: Any, converted: dict[nn.Module, nn.Module], seen: set[int]) -> Any:
    """Lists and dicts change in place."""
    if isinstance(value, nn.Module):
        return converted.get(value, value)
    if not isinstance(value, list | dict | tuple) or id(value) in seen:
        return value
    if isinstance(value, tuple):
        items = tuple(_replace_in(each, converted, seen) for each in value)
        return value if all(map(lambda a, b: a is b, items, value)) else getattr(value, "_make", tuple)(items)
    seen.add(id(value))
    for key, each in list(value.items() if isinstance(value, dict) else enumerate(value)):
        if (new := _replace_in(each, converted, seen)) is not each:
            value[key] = new
    return value


def _warn_of_old_weight(weight: Tensor) -> None:
    warnings.warn(
        f"a weight of shape {tuple(weight.shape)} that convert moved into a table is still used, and its "
        "gradient does not reach the table; something outside the converted module holds it or its embedding",
        RuntimeWarning,
        stacklevel=1,
    )


def was_swapped(weight: Tensor) -> bool:
    return _warn_of_old_weight in (weight._post_accumulate_grad_hooks or {}).values()


def remove_hooks(module: nn.Module) -> None:
    """Those that `swap` put on it."""
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_plain_outputs, _plain_inputs)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


@torch.compiler.disable
def _plain_outputs(_model: nn.Module, _inputs: Any, output: Any) -> Any:
    if any(isinstance(leaf, Placeholder) for leaf in _pytree.tree_leaves(output)):
        return _pytree.tree_map(plain, output)
    return None


@torch.compiler.disable
def _plain_inputs(_encoder: nn.Module, *inputs: Any) -> Any:
    """A placeholder would turn off its fast path, which alone gives zeros for padding."""
    return _pytree.tree_map(plain, inputs)
