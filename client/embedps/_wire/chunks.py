"""A large message as a stream of Chunks. They are transport only: the receiver assembles the whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Bytes
from embedps._core.limits import CHUNK_BYTES, MAX_CALL_BYTES, MAX_MESSAGE_BYTES
from embedps._wire.framing import pack, unpack
from embedps.v1.shard_pb2 import Chunk

# The limit is on ids and rows; this leaves room for what describes them, and for evicted ids.
_MAX_BYTES = MAX_CALL_BYTES + MAX_MESSAGE_BYTES


def cut(pieces: Sequence[Any], method: str = "") -> Iterator[bytes]:
    header = Chunk(method=method, size=sum(map(len, pieces)))
    for piece in pieces:
        data = np.frombuffer(piece, np.uint8)
        for start in range(0, len(data), CHUNK_BYTES):
            yield b"".join(pack(header, [data[start : start + CHUNK_BYTES]]))
            header.Clear()


def assemble(size: int, first: Bytes, rest: Iterator[bytes]) -> Bytes:
    if size > _MAX_BYTES:
        raise InvalidArgument(f"a call of {size:,} bytes is over the limit of {MAX_CALL_BYTES:,}; split it")
    whole, filled = np.empty(size, np.uint8), 0
    data: Bytes | None = first
    while data is not None and filled + len(data) <= size:
        whole[filled : filled + len(data)] = data
        filled += len(data)
        data = next((unpack(Chunk, raw)[1] for raw in rest), None)
    if data is not None or filled < size:
        raise InvalidArgument(
            f"expected chunks of {size:,} bytes in all, got {'fewer' if data is None else 'more'}"
        )
    return whole
