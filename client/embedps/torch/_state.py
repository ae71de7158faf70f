"""What a module's `state_dict` says of its tables: which they are, and how far they were trained."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import grpc
import torch
from torch import Tensor

from embedps._api.table import Table
from embedps._core.errors import Error, InvalidArgument
from embedps._transport.topology import Topology
from embedps._wire.grpc_errors import error_from
from embedps.v1.shard_pb2 import TableStatus

_PATIENCE_SECONDS = 0.5
_UNKNOWN = 2**64 - 1


class _Mark(NamedTuple):
    cluster: int
    incarnation: int
    restores: int
    # The ids of training lookups since the last restore.
    lookups: int


def _marks(tables: Mapping[str, Table]) -> dict[str, _Mark]:
    """Dense weights must be saved and loaded while a shard is down, too."""
    connection, keys = next(iter(tables.values()))._connection, [table._key for table in tables.values()]
    restores, lookups = dict.fromkeys(keys, _UNKNOWN), dict.fromkeys(keys, 0)
    with suppress(Error):
        for status in connection.in_one_epoch(partial(_statuses, keys)):
            restores[status.info.incarnation] = status.info.restores
            lookups[status.info.incarnation] += status.counters.hits + status.counters.misses
    return {
        name: _Mark(connection.cluster or 0, key, restores[key], lookups[key])
        for name, key in zip(tables, keys, strict=True)
    }


def _statuses(keys: list[int], topology: Topology) -> list[TableStatus]:
    try:
        return [each for link in topology.links for each in link.status(_PATIENCE_SECONDS, keys).tables]
    except grpc.RpcError as failure:
        topology.look()
        raise error_from(failure, "a shard") from None


def state_of(tables: Mapping[str, Table]) -> Tensor:
    """JSON as bytes. Its length follows from names and shapes alone, as loading in place needs."""
    described = {
        name: {"value_shape": tables[name].value_shape, "mark": [f"{number:016x}" for number in mark]}
        for name, mark in _marks(tables).items()
    }
    return torch.frombuffer(bytearray(json.dumps(described).encode()), dtype=torch.uint8)


def check_state(state: Any, tables: Mapping[str, Table]) -> None:
    """0.1.0 saved a dict of specs, without marks."""
    try:
        saved = state if isinstance(state, Mapping) else json.loads(bytes(state.round().byte().tolist()))
        shapes = {name: tuple(each["value_shape"]) for name, each in saved.items()}
        marks = {
            name: _Mark(*(int(text, 16) for text in saved[name]["mark"]))
            for name in saved
            if "mark" in saved[name]
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(
            "load_state_dict: '_extra_state' holds the tables' names as bytes, and has been changed; "
            "copy it from one of the states if you average them"
        ) from error
    if shapes != (own := {name: table.value_shape for name, table in tables.items()}):
        raise InvalidArgument(
            f"load_state_dict: expected the state of a module with these tables and row shapes: {own}, "
            f"got {shapes}; to load the rest, leave out its '_extra_state' and pass strict=False"
        )
    for name, now in _marks(tables).items() if marks else ():
        if problem := _problem(name, marks[name], now):
            advice = "a state dict holds no rows, so use embedps.torch.save and load, or restore a checkpoint"
            warnings.warn(f"load_state_dict: {problem}; {advice}", RuntimeWarning, stacklevel=1)


def _problem(name: str, then: _Mark, now: _Mark) -> str | None:
    is_same_table = then[:2] == now[:2]
    if not is_same_table and now.restores in (0, _UNKNOWN):
        return f"table {name!r} was made anew since this state was saved, and its rows are not there"
    if _UNKNOWN in (then.restores, now.restores):
        return None
    if now.lookups != (then.lookups if is_same_table and then.restores == now.restores else 0):
        # Without a name, so that Python shows it once for a whole model.
        return "tables have been trained since this state was saved, and their rows do not go back with it"
    return None
