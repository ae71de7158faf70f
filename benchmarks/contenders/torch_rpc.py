"""Two `torch.distributed.rpc` servers, on ids that are already row numbers."""

import os
from pathlib import Path

import numpy as np
import torch
from torch.distributed import rpc

from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import EPSILON, LEARNING_RATE, Floats, Ids, Workload

_SERVERS = ["server0", "server1"]

# A server's state. Remote calls name functions, so this is cheaper for them to reach than an RRef.
_state: dict[str, torch.Tensor] = {}


class Server:
    def __init__(self, workload: Workload, index: int, meeting_file: Path, channel: str) -> None:
        shape = (workload.capacity // len(_SERVERS) + 1, workload.dim)
        _state.update(weights=torch.zeros(shape), squares=torch.zeros(shape))
        _join(_SERVERS[index], index + 1, meeting_file, channel)


def _lookup(rows: torch.Tensor) -> torch.Tensor:
    return _state["weights"].index_select(0, rows)


def _push(rows: torch.Tensor, gradients: torch.Tensor) -> None:
    squares = _state["squares"].index_select(0, rows).addcmul_(gradients, gradients)
    _state["squares"].index_copy_(0, rows, squares)
    weights = _lookup(rows).addcdiv_(gradients, squares.sqrt_().add_(EPSILON), value=-LEARNING_RATE)
    _state["weights"].index_copy_(0, rows, weights)


class TorchRpc(Trainer):
    """`channel` is how TensorPipe moves tensors: "basic" over TCP, "cma" from process to process."""

    def __init__(self, workload: Workload, folder: Path, channel: str) -> None:
        meeting_file = folder / f"rpc-{channel}"
        self._servers = [
            Worker(f"{__name__}:Server", workload, index, meeting_file, channel)
            for index in range(len(_SERVERS))
        ]
        _join("trainer", 0, meeting_file, channel)
        self._gradients = torch.from_numpy(workload.gradients()).flatten(0, 1)
        self._positions = np.zeros(workload.capacity, np.int32)

    def step(self, batch: Ids) -> None:
        parts, inverse = self._split(batch.ravel())
        self._gather(parts, inverse)
        sizes = [len(part) for part in parts]
        summed = torch.zeros(sum(sizes), self._gradients.shape[1]).index_add_(0, inverse, self._gradients)
        # A view would be sent with all of its storage.
        pushes = zip(_SERVERS, parts, (part.clone() for part in summed.split(sizes)), strict=True)
        torch.futures.wait_all([rpc.rpc_async(server, _push, (part, sums)) for server, part, sums in pushes])

    def movement(self, rows: Ids) -> Floats:
        return self._gather(*self._split(rows)).numpy()

    def _split(self, rows: Ids) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Each server's distinct rows, and where each of `rows` is among those. Needs no sort."""
        order = np.arange(len(rows), dtype=np.int32)
        self._positions[rows] = order
        distinct = rows.compress(self._positions.take(rows) == order)
        odd = (distinct & 1).astype(bool)
        parts = [distinct.compress(~odd), distinct.compress(odd)]
        self._positions[np.concatenate(parts)] = order[: len(distinct)]
        inverse = torch.from_numpy(self._positions.take(rows)).long()
        return [torch.from_numpy(part >> 1) for part in parts], inverse

    def _gather(self, parts: list[torch.Tensor], inverse: torch.Tensor) -> torch.Tensor:
        calls = [
            rpc.rpc_async(server, _lookup, (part,)) for server, part in zip(_SERVERS, parts, strict=True)
        ]
        return torch.cat(torch.futures.wait_all(calls)).index_select(0, inverse)


def _join(name: str, rank: int, meeting_file: Path, channel: str) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    # The shared-memory transport polls without pause, on cores that the work needs.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=meeting_file.as_uri(), _transports=["uv"], _channels=[channel]
    )
    rpc.init_rpc(name, rank=rank, world_size=len(_SERVERS) + 1, rpc_backend_options=options)
