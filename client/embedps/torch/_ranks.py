"""Passing gradients between the ranks of a process group. Every method of `Ranks` is a collective."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from numpy.typing import NDArray

from embedps._errors import InvalidArgument
from embedps._gradient import Share
from embedps._table import Table

# A list of shares for each table.
Shares = list[list[Share]]


class Ranks:
    def __init__(self, group: Any, tables: Sequence[Table]) -> None:
        self._group, self._tables = group, tables
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # NCCL, for one, moves only tensors on its accelerator.
        on_host = "cpu:" in dist.get_backend_config(group)
        self._device = torch.device("cpu") if on_host else torch.accelerator.current_accelerator()

    def gather(self, number: int) -> list[int]:
        """Every rank's number."""
        return self._swap([np.array([number], np.int64)] * self.size, [1] * self.size).tolist()

    def share_out(self, shares: Shares) -> Shares:
        """All ranks' gradients for the shards that this rank pushes to: every `size`th one."""
        return _joined(self._exchange([self._pack(shares, rank) for rank in range(self.size)]))

    def gather_shares(self, shares: Shares) -> list[Shares]:
        """Every rank's gradients."""
        return self._exchange([self._pack(shares, None)] * self.size)

    def _pack(self, shares: Shares, rank: int | None) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The integers are each table's number of shares, then each share's counts, fences and ids."""
        integers, floats = [np.array([len(each) for each in shares], np.int64)], [np.empty(0, np.float32)]
        for share in (share for each in shares for share in each):
            assert share.counts is not None
            assert share.fences is not None
            shards = np.arange(len(share.counts))
            chosen = shards if rank is None else shards[rank :: self.size]
            stops = np.cumsum(share.counts)
            spans = [slice(stops[shard] - share.counts[shard], stops[shard]) for shard in chosen]
            integers += [share.counts * np.isin(shards, chosen), share.fences]
            integers += [share.ids[span] for span in spans]
            floats += [share.values[span].reshape(-1) for span in spans]
        return np.concatenate(integers), np.concatenate(floats)

    def _unpack(self, integers: NDArray[np.int64], floats: NDArray[np.float32]) -> Shares:
        numbers, integers = np.split(integers, [len(self._tables)])
        result: Shares = []
        for table, number in zip(self._tables, numbers, strict=True):
            shards = len(table._connection.links)
            result.append([])
            for _ in range(number):
                counts, fences, integers = np.split(integers, [shards, 2 * shards])
                ids, integers = np.split(integers, [counts.sum()])
                values, floats = np.split(floats, [len(ids) * table.spec._width])
                result[-1].append(Share(ids, values.reshape(-1, *table.value_shape), counts, fences))
        return result

    def _exchange(self, packed: Sequence[tuple[NDArray[np.int64], NDArray[np.float32]]]) -> list[Shares]:
        """Send rank `i` the `i`th, and return what each rank sent here."""
        origins = [table._origin for table in self._tables]
        fingerprint = xxhash.xxh64_intdigest(repr(origins).encode()) >> 1
        headers = [np.array([fingerprint, len(ints), len(floats)], np.int64) for ints, floats in packed]
        fingerprints, *sizes = self._swap(headers, [3] * self.size).reshape(-1, 3).T
        if (fingerprints != fingerprint).any():
            raise InvalidArgument(
                "SparseOptimizer: expected every rank to have the same tables in one cluster; rank "
                f"{self.rank} has {[origin.name for origin in origins]}. If they differ, pass sync=False"
            )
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


def _joined(by_rank: Sequence[Shares]) -> Shares:
    return [[share for shares in of_table for share in shares] for of_table in zip(*by_rank, strict=True)]


def ranks_of(group: Any, tables: Sequence[Table]) -> Ranks | None:
    """None for a process that trains alone."""
    together = dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1
    return Ranks(group, tables) if together else None
