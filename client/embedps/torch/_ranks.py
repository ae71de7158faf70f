"""Passing gradients between the ranks of a process group. Every method of `Ranks` is a collective."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from numpy.typing import NDArray

from embedps._api.table import Table
from embedps._calls.gradient import Term
from embedps._calls.rerouting import rerouted
from embedps._core.errors import InvalidArgument

# A list of terms for each table.
TermsByTable = list[list[Term]]
_HOST = torch.device("cpu")


class Ranks:
    def __init__(self, group: Any, tables: Sequence[Table], model_device: torch.device) -> None:
        self._group, self._tables = group, tables
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # NCCL, for one, moves only tensors on its accelerator.
        on_host = "cpu:" in dist.get_backend_config(group)
        self._device = _HOST if on_host else _accelerator_of(group, model_device)

    def for_another_thread(self) -> "Ranks":
        """The same ranks in a group of their own, since all must make a group's calls in one order."""
        if self.size == dist.get_world_size():
            return Ranks(dist.new_group(backend="gloo"), self._tables, _HOST)
        members = dist.get_process_group_ranks(self._group)
        group = dist.new_group(members, backend="gloo", use_local_synchronization=True)
        return Ranks(group, self._tables, _HOST)

    def gather(self, number: int) -> list[int]:
        """Every rank's number."""
        return self._swap([np.array([number], np.int64)] * self.size, [1] * self.size).tolist()

    def share_out(self, terms: TermsByTable) -> TermsByTable:
        """All ranks' gradients for the shards that this rank pushes to: every `size`th one."""
        shards = [len(table._connection.links) for table in self._tables]
        while True:
            alike = [
                rerouted(own, table.spec.index_num, count)
                for own, table, count in zip(terms, self._tables, shards, strict=True)
            ]
            if by_rank := self._exchange([self._pack(alike, rank) for rank in range(self.size)], shards):
                return _joined(by_rank)
            # Not all have heard of a scaling. Any numbers will do, as long as one rank gets all of an id.
            shards = self._swap([np.array(shards, np.int64)] * self.size, [len(shards)] * self.size).tolist()
            shards = shards[: len(self._tables)]

    def gather_terms(self, terms: TermsByTable) -> list[TermsByTable]:
        """Every rank's gradients."""
        return self._exchange([self._pack(terms, None)] * self.size)

    def _pack(self, terms: TermsByTable, rank: int | None) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The integers are each table's number of terms, then each term's shards, counts, fences and ids."""
        integers, floats = [np.array([len(each) for each in terms], np.int64)], [np.empty(0, np.float32)]
        for term in (term for each in terms for term in each):
            assert term.counts is not None
            assert term.fences is not None
            shards = np.arange(len(term.counts))
            chosen = shards if rank is None else shards[rank :: self.size]
            stops = np.cumsum(term.counts)
            spans = [slice(stops[shard] - term.counts[shard], stops[shard]) for shard in chosen]
            integers += [np.array([len(shards)]), term.counts * np.isin(shards, chosen), term.fences]
            integers += [term.ids[span] for span in spans]
            floats += [term.values[span].reshape(-1) for span in spans]
        return np.concatenate(integers), np.concatenate(floats)

    def _unpack(self, integers: NDArray[np.int64], floats: NDArray[np.float32]) -> TermsByTable:
        numbers, integers = np.split(integers, [len(self._tables)])
        result: TermsByTable = []
        for table, number in zip(self._tables, numbers, strict=True):
            result.append([])
            for _ in range(number):
                shards = integers[0]
                counts, fences, integers = np.split(integers[1:], [shards, 2 * shards])
                ids, integers = np.split(integers, [counts.sum()])
                values, floats = np.split(floats, [len(ids) * table.spec._width])
                result[-1].append(Term(ids, values.reshape(-1, *table.value_shape), counts, fences))
        return result

    def _exchange(
        self, packed: Sequence[tuple[NDArray[np.int64], NDArray[np.float32]]], shards: Sequence[int] = ()
    ) -> list[TermsByTable]:
        """Send rank `i` the `i`th, and return what each rank sent here; nothing if their `shards` differ."""
        origins = [table._origin for table in self._tables]
        own = [xxhash.xxh64_intdigest(repr(each).encode()) >> 1 for each in (origins, shards)]
        headers = [np.array([*own, len(ints), len(floats)], np.int64) for ints, floats in packed]
        of_tables, of_shards, *sizes = self._swap(headers, [4] * self.size).reshape(-1, 4).T
        if (of_tables != own[0]).any():
            raise InvalidArgument(
                "SparseOptimizer: expected every rank to have the same tables in one cluster; rank "
                f"{self.rank} has {[origin.name for origin in origins]}. If they differ, pass sync=False"
            )
        if (of_shards != own[1]).any():
            return []
        columns = [
            np.split(self._swap([each[i] for each in packed], size.tolist()), np.cumsum(size)[:-1])
            for i, size in enumerate(sizes)
        ]
        return [self._unpack(*each) for each in zip(*columns, strict=True)]

    def _swap(self, outgoing: Sequence[NDArray[Any]], incoming_sizes: list[int]) -> NDArray[Any]:
        sent = torch.from_numpy(np.concatenate(outgoing)).to(self._device)
        received = sent.new_empty(sum(incoming_sizes))
        dist.all_to_all_single(received, sent, incoming_sizes, [len(each) for each in outgoing], self._group)
        return received.numpy(force=True)


def _joined(by_rank: Sequence[TermsByTable]) -> TermsByTable:
    return [[term for terms in of_table for term in terms] for of_table in zip(*by_rank, strict=True)]


def _accelerator_of(group: Any, model_device: torch.device) -> torch.device | None:
    """Without `set_device`, the current one is the first on every rank."""
    if bound := getattr(group or dist.group.WORLD, "bound_device_id", None):
        return bound
    return torch.accelerator.current_accelerator() if model_device.type == "cpu" else model_device


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of(group: Any, tables: Sequence[Table], model_device: torch.device) -> Ranks | None:
    """None for a process that trains alone."""
    together = has_ranks() and dist.get_world_size(group) > 1
    return Ranks(group, tables, model_device) if together else None
