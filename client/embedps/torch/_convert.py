"""Moving a model's embeddings into tables, and leaving the rest of it as it is."""

import dataclasses
import math
import warnings
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from embedps import init
from embedps._api.client import Client
from embedps._api.table import Table
from embedps._core.checks import whole_number
from embedps._core.errors import AlreadyExists, InvalidArgument
from embedps._core.spec import TableSpec, default_seed
from embedps.optim import Optimizer
from embedps.torch._base import TableModule
from embedps.torch._new_tables import NewTable, ensure_tables
from embedps.torch._swap import CONVERTED, swap, was_swapped
from embedps.torch._weights import load_weight

Model = TypeVar("Model", bound=nn.Module)

_OPTIONS = (
    "initializer",
    "seed",
    "key_dtype",
    "value_dtype",
    "admit_after",
    "trainable",
    "export_history",
    "eviction",
    "ttl",
)
_HOOKS = [name for name in vars(nn.Module()) if name.endswith("_hooks")]
# What `apply_optimizer_in_backward` leaves on a weight, in torch and in TorchRec.
_WEIGHT_HOOKS = (
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
    "_in_backward_optimizers",
    "_optimizer_classes",
)


class _Place(NamedTuple):
    path: str
    module: Any
    # TorchRec's description of it, if any.
    config: Any


def convert(
    model: Model,
    client: Client,
    *,
    optimizer: Optimizer,
    capacity: int | None = None,
    prefix: str = "",
    min_rows: int = 0,
    **table_options: Any,
) -> Model:
    """Swap each `nn.Embedding` and `nn.EmbeddingBag` with at least `min_rows` rows for a module on a table.

    That includes those in TorchRec's collections. A table is named `prefix` + the module's path. A new one
    gets the module's weights, once, though every rank may call this; one that exists is left alone. With
    `capacity` rows for each table, any int64 is an id. `table_options` are those of `client.create_table`.

    Returns `model`, or its replacement if it is an embedding itself. A refusal changes nothing.
    """
    if not isinstance(model, nn.Module) or not isinstance(client, Client) or not isinstance(prefix, str):
        raise InvalidArgument("convert: expected a module, a client from embedps.connect, and text as prefix")
    for name in table_options.keys() - _OPTIONS:
        raise InvalidArgument(f"convert: expected table options among {_OPTIONS}, got {name!r}")
    places = _find(model, whole_number(min_rows, "convert: min_rows", 0))
    _check(model, places)
    options = {"optimizer": optimizer, "capacity": capacity, **table_options}
    # By weight. Modules that share one share its table.
    wanted: dict[Tensor, NewTable] = {}
    for place in places:
        if place.module.weight not in wanted:
            wanted[place.module.weight] = _new_table(place, prefix, options)
    by_name = {each.spec.name: each for each in wanted.values()}
    for table in client.tables():
        if table.name in by_name:
            _check_existing(table.spec, by_name[table.name].spec, options)
    tables = ensure_tables(client, by_name)
    by_weight = {weight: tables[each.spec.name] for weight, each in wanted.items()}
    return swap(model, [place.module for place in places], by_weight)


def _find(model: nn.Module, min_rows: int) -> list[_Place]:
    places, configs = [], dict[nn.Module, Any]()
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel | torch.jit.ScriptModule):
            raise InvalidArgument(
                f"convert: expected a model before it is wrapped, got a {type(module).__name__}"
            )
        for method, holder in (
            ("embedding_bag_configs", "embedding_bags"),
            ("embedding_configs", "embeddings"),
        ):
            if hasattr(type(module), method) and isinstance(
                held := module._modules.get(holder), nn.ModuleDict
            ):
                configs |= {held[each.name]: each for each in getattr(module, method)() if each.name in held}
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.num_embeddings >= min_rows:
            places.append(_Place(path, module, configs.get(module)))
    if not places and not any(isinstance(module, TableModule) for module in model.modules()):
        raise InvalidArgument(
            f"convert: found no nn.Embedding or nn.EmbeddingBag with at least {min_rows:,} rows"
        )
    return places


def _check(model: nn.Module, places: list[_Place]) -> None:
    chosen, elsewhere = {place.module for place in places}, {}
    for path, module in model.named_modules():
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, Tensor) and not (module in chosen and name == "weight"):
                elsewhere[_memory_of(value)] = f"{path}.{name}".lstrip(".")
    weights: dict[int, Tensor] = {}
    for path, module, _ in places:
        why = _obstacle(module)
        if why is None and (memory := _memory_of(module.weight)) in elsewhere:
            why = f"its weight is tied to {elsewhere[memory]!r}"
        if why is None and weights.setdefault(memory, module.weight) is not module.weight:
            why = "its weight shares memory with another embedding's, and is not the same parameter"
        if why is not None:
            raise InvalidArgument(
                f"convert: cannot keep what {path or 'the module'!r} does: {why}; nothing was changed"
            )


def _memory_of(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (is_plain and tensor.data_ptr()) or id(tensor)


def _obstacle(module: Any) -> str | None:
    if type(module) not in CONVERTED or "forward" in vars(module):
        return f"a {type(module).__name__} has code of its own"
    for option in ("max_norm", "scale_grad_by_freq"):
        if getattr(module, option):
            return f"it has {option}"
    if any(getattr(module, name) for name in _HOOKS):
        return "it has hooks; register them after convert"
    if type(module.weight) is not nn.Parameter or [
        *module._parameters,
        *module._buffers,
        *module._modules,
    ] != ["weight"]:
        return "it holds something other than one plain weight"
    if was_swapped(module.weight):
        return "its weight went into a table with another module; convert a module that holds both"
    if any(getattr(module.weight, name, None) for name in _WEIGHT_HOOKS):
        return "its weight has hooks, or an optimizer in backward"
    if module.weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {module.weight.dtype}, and rows are float32"
    return None


def _new_table(place: _Place, prefix: str, options: dict[str, Any]) -> NewTable:
    module, weight = place.module, place.module.weight
    name = prefix + ".".join(part for part in place.path.split(".") if part != "_orig_mod")
    if not name:
        raise InvalidArgument("convert: the model is an embedding itself, so give its table's name as prefix")
    index_num = module.num_embeddings if options["capacity"] is None else None
    defaults: dict[str, Any] = {"seed": default_seed(name), "index_num": index_num}
    if "initializer" not in options:
        defaults["initializer"] = _initializer(place)
    spec = TableSpec(name, (module.embedding_dim,), **defaults | options)
    if spec.ttl and not (weight.requires_grad and spec.trainable):
        raise InvalidArgument(
            f"convert: {name!r} is frozen, and only training renews a row, so a ttl would remove them all; "
            "nothing was changed"
        )

    def fill(table: Table) -> None:
        if not weight.is_meta:
            load_weight(table, weight)
        elif module.padding_idx is not None and index_num is not None:
            table.put(module.padding_idx, 0.0)

    return NewTable(spec, fill)


def _initializer(place: _Place) -> init.Initializer:
    """For ids without a row: as the module's own rows are, or would have been."""
    weight, config = place.module.weight.detach(), place.config
    if not weight.is_meta:
        spread = float(torch.linalg.vector_norm(weight[:10_000].float())) / math.sqrt(
            weight[:10_000].numel() or 1
        )
        return init.Normal(0, float(f"{spread:.2g}")) if 0 < spread < math.inf else init.Zeros()
    if config is None:
        return init.Normal(0, 1)
    if isinstance(config.init_fn, partial) and config.init_fn.func is nn.init.uniform_:
        return init.Uniform(config.init_fn.keywords.get("a", 0.0), config.init_fn.keywords.get("b", 1.0))
    raise InvalidArgument(f"convert: {place.path!r} has an init_fn and no weights; give an initializer")


def _check_existing(present: TableSpec, wanted: TableSpec, options: dict[str, Any]) -> None:
    if (present.value_shape, present.index_num) != (wanted.value_shape, wanted.index_num):
        raise AlreadyExists(
            f"convert: table {wanted.name!r} has dim {present.dim} and index_num {present.index_num}, "
            f"not {wanted.dim} and {wanted.index_num}; drop it, or give another prefix"
        )
    asked = dataclasses.replace(present, **{name: getattr(wanted, name) for name in options})
    if differences := present._differences(asked):
        warnings.warn(
            f"convert: table {wanted.name!r} exists, and stays as it is: {differences}", stacklevel=3
        )
