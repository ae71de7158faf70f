"""Two Redis servers that hold rows and accumulators by raw id, with Adagrad in the trainer."""

import os
import shutil
import subprocess
from pathlib import Path

import hiredis  # noqa: F401 (without it, redis-py falls back to a far slower parser)
import numpy as np
import redis
import torch
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from benchmarks.contenders.ports import free_ports
from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.worker import NotInstalled
from benchmarks.harness.workload import EPSILON, LEARNING_RATE, Floats, Ids, Workload

# Commands this small let the servers work while the trainer encodes or parses the next one.
_KEYS_PER_COMMAND = 2048


class RedisServers(Trainer):
    def __init__(self, workload: Workload, folder: Path) -> None:
        if shutil.which("redis-server") is None:
            raise NotInstalled("redis-server is not on PATH")
        self._connections = [_start_server(port, folder) for port in free_ports(2)]
        self._dim = workload.dim
        self._gradients = torch.from_numpy(workload.gradients()).flatten(0, 1)

    def step(self, batch: Ids) -> None:
        keys, inverse, commands = self._split(batch.ravel())
        state = self._fetch(keys, commands)
        weights, squares = torch.from_numpy(state).split(self._dim, dim=1)
        weights.index_select(0, inverse)
        # With one trainer, what the lookup read is still current: the push need not read again.
        summed = torch.zeros(len(keys), self._dim).index_add_(0, inverse, self._gradients)
        squares.addcmul_(summed, summed)
        weights.addcdiv_(summed, squares.sqrt().add_(EPSILON), value=-LEARNING_RATE)
        pairs = keys * 2
        pairs[0::2], pairs[1::2] = keys, state.view(f"V{state[0].nbytes}").ravel().tolist()
        for connection, start, stop in commands:
            connection.send_command("MSET", *pairs[2 * start : 2 * stop])
        for connection, _, _ in commands:
            connection.read_response()

    def movement(self, ids: Ids) -> Floats:
        keys, inverse, commands = self._split(ids)
        return self._fetch(keys, commands)[inverse.numpy(), : self._dim]

    def _split(self, ids: Ids) -> tuple[list[bytes], torch.Tensor, list[tuple[redis.Connection, int, int]]]:
        """The distinct keys, where each id is among them, and which range each command takes where."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        # Negative ids live on the first server. Scrambled ids fall evenly on both sides.
        edges = [0, int(np.searchsorted(distinct, 0)), len(distinct)]
        commands = [
            (connection, start + offset, min(start + offset + _KEYS_PER_COMMAND, stop))
            for offset in range(0, len(distinct), _KEYS_PER_COMMAND)
            for connection, start, stop in zip(self._connections, edges, edges[1:], strict=False)
            if start + offset < stop
        ]
        return distinct.view("V8").tolist(), torch.from_numpy(inverse), commands

    def _fetch(self, keys: list[bytes], commands: list[tuple[redis.Connection, int, int]]) -> Floats:
        for connection, start, stop in commands:
            connection.send_command("MGET", *keys[start:stop])
        state = np.empty((len(keys), 2 * self._dim), np.float32)
        zeros = bytes(state[0].nbytes)
        for connection, start, stop in commands:
            values = b"".join([value or zeros for value in connection.read_response()])
            state[start:stop] = np.frombuffer(values, np.float32).reshape(stop - start, -1)
        return state


def _start_server(port: int, folder: Path) -> redis.Connection:
    """The server ends with the worker's process group."""
    subprocess.Popen(
        ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(folder)],
        # Redis uses jemalloc, which has its own way to keep freed pages.
        env={**os.environ, "MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1"},
    )
    until_listening = Retry(ConstantBackoff(0.05), 200, supported_errors=(OSError, redis.ConnectionError))
    connection = redis.Connection(host="127.0.0.1", port=port, protocol=2, retry=until_listening)
    connection.connect()
    return connection
