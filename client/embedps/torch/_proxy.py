"""A `grad` of one number that stands for tables' gradients, so that clipping and `GradScaler` reach those.

Its norms are theirs, and what scales or clamps it in place does that to them. Anything else, such as a dense
optimizer, sees the number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils

_READS = {"norm", "linalg_norm", "linalg_vector_norm", "isfinite", "isinf", "isnan"}
_WRITES = {"mul_", "__imul__", "div_", "__idiv__", "__itruediv__", "nan_to_num_"}
_WRITES |= {"clip_", "clamp_", "clamp_min_", "clamp_max_"}
_WRITES_OF_LISTS = {"_foreach_mul_", "_foreach_div_", "_foreach_clamp_min_", "_foreach_clamp_max_"}


class GradientProxy(Tensor):
    # Gives the gradients. With several ranks in sync that is a collective.
    source: Callable[[], list[Tensor]]
    # Set on the one proxy that takes part in `GradScaler`'s check. It gets that call, and `found_inf`.
    check: Callable[[Callable[[list[Tensor]], Any], Tensor], None] | None = None

    @classmethod
    def of(cls, number: Tensor, source: Callable[[], list[Tensor]]) -> "GradientProxy":
        proxy = number.as_subclass(cls)
        proxy.source = source
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if args and isinstance(args[0], cls):
                if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                    return args[0]
                if name in _READS:
                    return _read(func, args[0], args[0].source(), args[1:], kwargs)
                if name in _WRITES:
                    _write(func, args[0].source(), args[1:], kwargs)
                    return args[0]
            elif name == "_foreach_norm":
                return _norms(*args, **kwargs)
            elif name in _WRITES_OF_LISTS:
                return _write_all(func, getattr(Tensor, name.removeprefix("_foreach_")), *args, **kwargs)
            elif func is torch._amp_foreach_non_finite_check_and_unscale_:
                return _unscale(func, *args)
            return func(*args, **kwargs)


# Clipping then hands over all gradients in one list, in which a table that is named twice counts once.
_foreach_utils._foreach_supported_types.append(GradientProxy)


def _read(func: Any, proxy: Tensor, gradients: Sequence[Tensor], rest: Any, kwargs: Any) -> Tensor:
    flat = [each.flatten() for each in gradients if each.numel()]
    whole = flat[0] if len(flat) == 1 else torch.cat(flat) if flat else torch.zeros(1, device="cpu")
    result = func(whole, *rest, **kwargs).to(proxy.device)
    return result.to(proxy.dtype) if result.is_floating_point() and not kwargs.get("dtype") else result


def _write(func: Any, gradients: Sequence[Tensor], rest: Any, kwargs: Any) -> None:
    on_host = [each.cpu() if isinstance(each, Tensor) else each for each in rest]
    for gradient in gradients:
        func(gradient, *on_host, **kwargs)


def _once_each(tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    """By the position of each proxy, the gradients that none before it stands for."""
    found, seen = {}, set[int]()
    for position, tensor in enumerate(tensors):
        if isinstance(tensor, GradientProxy):
            found[position] = [each for each in tensor.source() if id(each) not in seen]
            seen.update(map(id, found[position]))
    return found


def _norms(tensors: Sequence[Tensor], *rest: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    norms = list(torch._foreach_norm(list(tensors), *rest, **kwargs))
    for position, gradients in _once_each(tensors).items():
        norms[position] = _read(torch.linalg.vector_norm, tensors[position], gradients, rest, kwargs)
    return tuple(norms)


def _write_all(func: Any, singly: Any, tensors: Sequence[Tensor], other: Any) -> Any:
    proxies, per_tensor = _once_each(tensors), isinstance(other, list | tuple)
    for position, gradients in proxies.items():
        _write(singly, gradients, [other[position] if per_tensor else other], {})
    if plain := [position for position in range(len(tensors)) if position not in proxies]:
        func([tensors[i] for i in plain], [other[i] for i in plain] if per_tensor else other)
    return tensors


def _unscale(func: Any, tensors: Sequence[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """An anchor may be in a dense optimizer too, so its proxy takes no part: rows would be unscaled twice."""
    plain = [each for each in tensors if not isinstance(each, GradientProxy)]
    checks = [each.check for each in tensors if isinstance(each, GradientProxy) and each.check]

    def unscale(more: list[Tensor]) -> None:
        if plain or more:
            func([*plain, *more], found_inf, factor)
        plain.clear()

    for check in checks:
        check(unscale, found_inf)
    unscale([])
