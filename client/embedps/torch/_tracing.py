"""A trace would keep the rows of the ids that it saw, and give those for any."""

from typing import Any

import torch
from torch._subclasses import FakeTensor

from embedps._core.errors import InvalidArgument


def refuse_tracing(module: object, *given: Any) -> None:
    if torch.jit.is_tracing() or any(isinstance(each, FakeTensor | torch.fx.Proxy) for each in given):
        raise InvalidArgument(
            f"{module!r} cannot be traced or exported, since its rows are not in the model; "
            "embedps.torch.freeze(model) gives a copy that can"
        )
