"""What an optimizer needs whose groups are not torch's own list."""

from typing import Any

import torch

State = dict[str, Any]


class OptimizerBase(torch.optim.Optimizer):
    """Lightning calls methods on a wrapper that reads this object's attributes, so none may assign one."""

    def __init__(self) -> None:
        # torch's constructor would make groups. This sets up the hooks alone.
        torch.optim.Optimizer.__setstate__(self, {"defaults": {}})

    def _state(self) -> State:
        raise NotImplementedError

    def _load_state(self, state: State) -> None:
        raise NotImplementedError

    def state_dict(self) -> State:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state = self._state()
        for after in self._optimizer_state_dict_post_hooks.values():
            state = after(self, state) or state
        return state

    def load_state_dict(self, state_dict: State) -> None:
        state = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state = before(self, state) or state
        self._load_state(state)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)
