"""A digest of a shard's state that is equal wherever the same records were applied.

It leaves out what is an accident of one process: slots, the gaps in the order of use, counts of reads.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from embedps.v1.storage_pb2 import TableHeader
from embedps_server.store.capture import Piece
from embedps_server.store.slot_reader import Block
from embedps_server.store.state import ShardState

_ORDERS = ("recency", "waiting_recency")
_Hashes = NDArray[np.uint64]


class Digest:
    """`state` is a copy from the instant of the capture whose pieces it is given. It keeps 12 bytes a row."""

    def __init__(self, state: ShardState, headers: Sequence[TableHeader]) -> None:
        self._whole = xxh3_128()
        lost = [status for _, status in sorted(state.lost.items())]
        for message in (*headers, *lost, state.retirement, state.heritage):
            self._whole.update(message.SerializeToString(deterministic=True))
        sessions = [
            (id_, each.floor, [(key, *one[:2], one.evicted.tobytes()) for key, one in each.outcomes.items()])
            for id_, each in state.sessions.active.items()
        ]
        dormant = list(state.sessions.dormant.items())
        self._whole.update(repr((state.cluster, state.revision, sessions, dormant)).encode())
        # By table: its erasures, and by order of use, its rows' places and hashes.
        self._erased: defaultdict[int, xxh3_128] = defaultdict(xxh3_128)
        self._rows: defaultdict[tuple[int, str], list[tuple[NDArray[Any], _Hashes]]] = defaultdict(list)
        self.bytes_read = 0

    def add(self, piece: Piece) -> None:
        for block in piece.blocks:
            self.bytes_read += sum(column.nbytes for column in block.values())
            if "erased" in block:
                self._erased[piece.table].update(block["erased"].tobytes())
            else:
                (order,) = (name for name in _ORDERS if name in block)
                self._rows[piece.table, order].append((block[order], _row_hashes(block, order)))

    def finish(self) -> bytes:
        for _, erased in sorted(self._erased.items()):
            self._whole.update(erased.digest())
        for key in sorted(self._rows):
            places, hashes = map(np.concatenate, zip(*self._rows.pop(key), strict=True))
            self._whole.update(hashes[np.argsort(places)].tobytes())
        return self._whole.digest()


def _mixed(x: _Hashes) -> _Hashes:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _row_hashes(block: Block, order: str) -> _Hashes:
    rows = len(block[order])
    hashes = np.zeros(rows, np.uint64)
    for name in sorted(block.keys() - {order}):
        if (column := block[name]).size:
            word = np.uint16 if column.itemsize == 2 else np.uint32
            words = np.ascontiguousarray(column).reshape(rows, -1).view(word)
            factors = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
            hashes = _mixed(hashes + words.astype(np.uint64) @ factors)
    return hashes
