"""What autograd does with an anchor tells what the caller meant to do with the weight that it stands for."""

import warnings
from typing import Any

import torch
from torch import Tensor

from embedps._core.errors import InvalidArgument


def from_lookup(anchor: Tensor) -> Tensor:
    """The anchor's gradient. Any other term, even a zero, takes the sign away."""
    return torch.full_like(anchor, -0.0)


def accumulates(node: Any) -> bool:
    """In backward: whether this pass adds to the `grad` of the anchor with that node."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        raise InvalidArgument(
            "torch.autograd.grad cannot give the gradient of a converted embedding's rows; "
            "ask for that of its output, or call backward"
        ) from None


def watch_for_other_terms(anchor: Tensor, module: object) -> None:
    """In backward, before the anchor gets this pass's gradient."""

    def check(gradient: Tensor) -> None:
        handle.remove()
        if not gradient.signbit().item() or gradient.item():
            warnings.warn(
                f"the loss uses the parameter of {module!r}, which holds no rows, so a penalty over "
                "model.parameters() leaves the table out; penalize the rows that are looked up",
                RuntimeWarning,
                stacklevel=1,
            )

    handle = anchor.register_hook(check)
