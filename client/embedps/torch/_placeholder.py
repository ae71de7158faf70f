"""A tensor that has its shape and its place in the graph now, and its values when they are first needed.

Cheap operations on it give placeholders too, so that `emb(x).sum(1)` in a loop still waits for nothing. All
that happens below autograd, which records the same graph as for plain tensors.
"""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from embedps._core.errors import InvalidArgument

_VIEWS = (
    "alias detach expand flatten permute reshape select slice squeeze t transpose unsqueeze view _unsafe_view"
)
_ARITHMETIC = "add cat clone div masked_fill mean mul neg pow relu stack sub sum tanh where _to_copy"
_DEFERRED = {getattr(torch.ops.aten, name) for name in f"{_VIEWS} {_ARITHMETIC}".split()}
# These read the memory itself, or the tensor's class.
_NEED_MEMORY = {
    "numpy",
    "tolist",
    "data_ptr",
    "storage",
    "untyped_storage",
    "_typed_storage",
    "share_memory_",
}
_NEED_MEMORY |= {
    "__array__",
    "__dlpack__",
    "__reduce_ex__",
    "__deepcopy__",
    "__repr__",
    "__format__",
    "clone",
}


class Source(Protocol):
    def later(self, cell: "Cell", compute: Callable[[], Tensor]) -> None:
        """Fill `cell` after all the cells before it."""

    def resolve(self) -> None:
        """Fill every cell."""


class Cell:
    """Has a source until it has its value."""

    __slots__ = ("source", "value")
    value: Tensor

    def __init__(self, source: Source) -> None:
        self.source: Source | None = source

    def get(self) -> Tensor:
        if (source := self.source) is not None:
            source.resolve()
        return self.value

    def fill(self, value: Tensor) -> None:
        self.value, self.source = value, None


class Form(NamedTuple):
    shape: tuple[int, ...]
    # None for those of a contiguous tensor.
    strides: tuple[int, ...] | None
    dtype: torch.dtype


class Placeholder(Tensor):
    _cell: Cell

    @staticmethod
    def __new__(cls: Any, cell: Cell, form: Form, device: torch.device) -> "Placeholder":
        self = Tensor._make_wrapper_subclass(cls, form.shape, form.strides, dtype=form.dtype, device=device)
        self._cell = cell
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A library's own operator may read memory before it is dispatched.
        is_foreign = isinstance(func, torch._ops.OpOverloadPacket | torch._ops.OperatorBase)
        with torch._C.DisableTorchFunctionSubclass():
            if is_foreign or func is Tensor.backward or getattr(func, "__name__", "") in _NEED_MEMORY:
                args, kwargs = _mapped(plain, (args, kwargs))
            if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
                return _set_data(*args)
            if func is not Tensor.backward:
                return func(*args, **(kwargs or {}))
        # Hooks run in it, which expect subclasses to work.
        return func(*args, **(kwargs or {}))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func.overloadpacket in _DEFERRED and (deferred := _defer(func, args, kwargs)) is not None:
                return deferred
            result = _run(func, *_mapped(_cell_of, (args, kwargs)))
            if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
                with torch._C._DisableTorchDispatch():
                    args[0].as_strided_(result.shape, result.stride(), 0)
            return result


def _set_data(tensor: Tensor, data: Tensor) -> None:
    data = plain(data).detach()
    if not isinstance(tensor, Placeholder):
        tensor.data = data
    elif (data.shape, data.dtype, data.device) != (tensor.shape, tensor.dtype, tensor.device):
        raise InvalidArgument("the data of a converted embedding's output keeps its shape; clone it first")
    else:
        tensor._cell.get()
        tensor._cell = copy.copy(tensor._cell)
        tensor._cell.fill(data)


def _mapped(change: Callable[[Any], Any], given: Any) -> Any:
    if type(given) in (tuple, list):
        return type(given)([_mapped(change, each) for each in given])
    return (
        {key: _mapped(change, each) for key, each in given.items()} if type(given) is dict else change(given)
    )


def _cell_of(given: Any) -> Any:
    return given._cell if isinstance(given, Placeholder) else given


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = _mapped(lambda each: each.get() if type(each) is Cell else each, (args, kwargs))
    return func(*args, **kwargs)


def _defer(func: Any, args: Any, kwargs: Any) -> "Placeholder | None":
    tensors = [
        each
        for arg in args
        for each in (arg if type(arg) in (list, tuple) else (arg,))
        if isinstance(each, Tensor)
    ]
    waiting = [each for each in tensors if type(each) is Placeholder and each._cell.source is not None]
    # A gradient must be plain.
    if not waiting or func._schema.is_mutable or torch._C._current_graph_task_id() != -1:
        return None
    source, device = waiting[0]._cell.source, waiting[0].device
    if source is None or any(each._cell.source is not source for each in waiting):
        return None
    for each in tensors:
        if (
            type(each) not in (Placeholder, Tensor, torch.nn.Parameter)
            or each.layout != torch.strided
            or each.is_nested
        ):
            return None
    if {kwargs.get("device") or device, *(each.device for each in tensors)} != {device}:
        return None
    # Other operands may change in place before this runs.
    args = _mapped(lambda each: each.clone() if isinstance(each, Tensor) and not _waits(each) else each, args)
    options = tuple((key, value) for key, value in kwargs.items() if key not in ("device", "pin_memory"))
    form = _form_of(func, tuple(map(_described, args)), options, tuple(map(type, args)))
    source.later(cell := Cell(source), partial(_run, func, _mapped(_cell_of, args), kwargs))
    return Placeholder(cell, form, device)


def _waits(tensor: Tensor) -> bool:
    return type(tensor) is Placeholder and tensor._cell.source is not None


def _described(given: Any) -> Any:
    if isinstance(given, Tensor):
        return Form(tuple(given.shape), given.stride(), given.dtype)
    return tuple(map(_described, given)) if type(given) in (list, tuple) else given


@lru_cache(maxsize=4096)
def _form_of(func: Any, args: Any, options: Any, _types: tuple[type, ...]) -> Form:
    """Without `_types`, the cache would take 2 for 2.0, which promotes integers."""

    def on_meta(given: Any) -> Any:
        if type(given) is Form:
            return torch.empty_strided(given.shape, given.strides or (), dtype=given.dtype, device="meta")
        return list(map(on_meta, given)) if type(given) is tuple else given

    return _described(func(*map(on_meta, args), **dict(options)))


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Placeholder) -> Tensor:
        return placeholder._cell.get().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def plain(given: Any) -> Any:
    """A placeholder as an ordinary tensor in the same graph. Anything else stays as it is."""
    return _Plain.apply(given) if isinstance(given, Placeholder) else given
