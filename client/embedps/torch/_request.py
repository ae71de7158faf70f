"""A module's lookup, made at once or ahead of its forward pass."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from embedps._calls.fetch import FeatureQuery, Fetched, fetch
from embedps._transport.connection import Connection
from embedps.torch._autograd import Recorder, attach
from embedps.torch._inputs import Input
from embedps.torch._on_device import expand
from embedps.torch._staging import Staged, stage

# Other devices lack pinned memory or `embedding_bag`, so the host makes their outputs.
EXPANDING_DEVICES = ("cuda", "xpu")


class Request:
    """`queries` and `inputs` have an entry per feature."""

    def __init__(
        self, connection: Connection, queries: Sequence[FeatureQuery], inputs: Sequence[Input]
    ) -> None:
        self._connection, self._queries = connection, queries
        self._devices = [each.device for each in inputs]
        self._scores = [each.scores for each in inputs]
        # Whether the lookup under way is a training one, its outputs' devices, and its result.
        self._ahead: tuple[bool, list[torch.device], Future[Fetched | Staged]] | None = None

    def _output_devices(self, otherwise: torch.device) -> list[torch.device]:
        return [device or otherwise for device in self._devices]

    def start(self, train: bool, otherwise: torch.device) -> None:
        devices = self._output_devices(otherwise)
        self._queries = [each._replace(input=each.input.detached()) for each in self._queries]
        self._ahead = train, devices, self._connection.in_background(self._fetch, train, devices)

    def outputs(self, train: bool, anchor: Tensor, record: Recorder) -> Sequence[Tensor]:
        """If `anchor` requires a gradient, backward gives `record` the tables'."""
        devices = self._output_devices(anchor.device)
        if isinstance(found := self._result(train, devices), Staged):
            return expand(found, devices[0], self._scores, anchor, record)
        return attach(found, devices, self._scores, anchor, record)

    def _result(self, train: bool, devices: list[torch.device]) -> Fetched | Staged:
        """What `start` fetched serves once, as its memory becomes the output, and only as asked for."""
        ahead, self._ahead = self._ahead, None
        return ahead[2].result() if ahead and ahead[:2] == (train, devices) else self._fetch(train, devices)

    def _fetch(self, train: bool, devices: list[torch.device]) -> Fetched | Staged:
        # On CUDA, torch has no deterministic gradient of a bag's maximum.
        refused = torch.are_deterministic_algorithms_enabled() and any(
            each.input.pooling == "max" for each in self._queries
        )
        if devices[0].type in EXPANDING_DEVICES and len(set(devices)) == 1 and not refused:
            return fetch(self._connection, self._queries, train, partial(stage, device=devices[0]), False)
        return fetch(self._connection, self._queries, train, lambda fetched: fetched)


class Prefetched:
    """A lookup under way, from a module's `prefetch`. Call that module with it in place of the input."""

    def __init__(self, module: object, request: Request) -> None:
        self._module, self._request = module, request

    def __repr__(self) -> str:
        return f"Prefetched(for {self._module!r})"
