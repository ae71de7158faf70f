"""A copy of a model that needs no cluster."""

from typing import Any, TypeVar

from torch import nn

from embedps._api.table import Table
from embedps._core.errors import InvalidArgument
from embedps._core.packed_rows import checked_dtype
from embedps.torch._base import TableModule, table_modules
from embedps.torch._copying import copy_with
from embedps.torch._frozen import (
    FrozenEmbedding,
    FrozenEmbeddingBag,
    FrozenEmbeddingCollection,
    FrozenFeature,
    Source,
)
from embedps.torch._local_rows import BufferedRows, LiveRows
from embedps.torch._modules import EmbeddingBag, EmbeddingCollection
from embedps.torch._saving import unwrapped
from embedps.torch._swap import remove_hooks

Model = TypeVar("Model", bound=nn.Module)


def freeze(model: Model, *, dtype: Any = "float32", follow: float | None = None) -> Model:
    """A copy in `eval()` for inference, whose modules hold their tables' rows in buffers of that `dtype`.

    With `follow`, they read rows that are brought up to date every so many seconds instead, as long as the
    model's client is open. The dense weights stay as they are now.
    """
    dtype, own = checked_dtype(dtype, "freeze"), unwrapped(model)
    modules = table_modules(own, "freeze")
    for path, module in own.named_modules():
        if isinstance(module, TableModule) and (why := _obstacle(module)):
            raise InvalidArgument(
                f"freeze: {path or 'the module'!r} has {why}, which a copy would lose; move that to a module "
                "that holds the embedding"
            )
    sources: dict[Table, Source] = {}
    for table in dict.fromkeys(table for module in modules for table in module._tables()):
        if follow is None:
            sources[table] = BufferedRows(table.export(dtype=dtype))
        else:
            sources[table] = LiveRows(table.follow(follow, dtype))
    frozen = copy_with(own, {module: _frozen(module, sources) for module in modules}, "freeze")
    for module in frozen.modules():
        remove_hooks(module)
    return frozen.eval().requires_grad_(False)


def _obstacle(module: TableModule) -> str | None:
    if "forward" in vars(module) or not type(module).forward.__module__.startswith("embedps."):
        return "a forward of its own"
    held = [*module._modules, *module._parameters, *module._buffers]
    return next((repr(name) for name in held if name not in ("anchor", "tied")), None)


def _frozen(module: TableModule, sources: dict[Table, Source]) -> nn.Module:
    def make(kind: type[FrozenFeature], name: str) -> Any:
        feature = module._features.features[name]
        table = module._features.tables[str(feature.table)]
        return kind(sources[table], feature, table.spec.index_num)

    if isinstance(module, EmbeddingCollection):
        frozen: Any = FrozenEmbeddingCollection(
            {name: make(FrozenFeature, name) for name in module.features.features}
        )
    else:
        frozen = make(FrozenEmbeddingBag if isinstance(module, EmbeddingBag) else FrozenEmbedding, "input")
        frozen.padding_idx = module.padding_idx
        if isinstance(module, EmbeddingBag):
            frozen.include_last_offset = module.include_last_offset
        frozen.follows_dtype = frozen.keeps_jagged = module._is_converted
        frozen.like = frozen.like.to(module.anchor.dtype)
    # Attributes and hooks that the user put on it go along.
    for name in vars(module).keys() - vars(frozen).keys() - {"tied"}:
        if not name.startswith("_"):
            setattr(frozen, name, getattr(module, name))
    for name in (name for name in vars(module) if name.startswith("_forward_") and "hooks" in name):
        getattr(frozen, name).update(getattr(module, name))
    return frozen.to(module.anchor.device)
