"""Protobuf messages whose large `data` field is neither copied in nor copied out.

`pack` writes field 1 twice: empty, then with a five-byte length. Any protobuf parser keeps the second,
and its bytes start at offset 8, so arrays can be read in place. Messages from generated stubs are
parsed the ordinary way.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError

from embedps._core.errors import InvalidArgument

if TYPE_CHECKING:
    from embedps._core.jit import Bytes

_PREFIX = b"\x0a\x00\x0a"
DATA_OFFSET = 8


@lru_cache(maxsize=4096)
def padded_varint(number: int) -> bytes:
    """Five bytes, for any number below 2**35."""
    spread = number & 0x7F | number << 1 & 0x7F00 | number << 2 & 0x7F0000 | number << 3 & 0x7F000000
    return (spread | 0x80808080 | number >> 28 << 32).to_bytes(5, "little")


def pack(message: Any, data: list[Any]) -> list[Any]:
    """The pieces of `message` serialized with `data`, which is flat byte buffers, as its field 1."""
    if not data:
        return [message.SerializeToString()]
    return [_PREFIX + padded_varint(sum(map(len, data))), *data, message.SerializeToString()]


def unpack(kind: Any, raw: bytes | Bytes) -> tuple[Any, Bytes]:
    """The message and its data. The message's own `data` field is left empty."""
    view = memoryview(raw)  # type: ignore[arg-type]
    data, rest = view[:0], view
    if len(view) >= DATA_OFFSET and view[:3] == _PREFIX:
        a, b, c, d, e = view[3:DATA_OFFSET]
        end = DATA_OFFSET + (a & 0x7F | (b & 0x7F) << 7 | (c & 0x7F) << 14 | (d & 0x7F) << 21 | e << 28)
        if a & b & c & d & 0x80 and e < 0x80 and end <= len(view):
            data, rest = view[DATA_OFFSET:end], view[end:]
    message = parse(kind, rest)
    if own := message.data:
        data = own
        message.ClearField("data")
    return message, np.frombuffer(data, np.uint8)


def parse(kind: Any, raw: bytes | memoryview) -> Any:
    try:
        return kind.FromString(raw)
    except DecodeError as error:
        raise InvalidArgument(f"expected a {kind.DESCRIPTOR.name}, got bytes that do not parse") from error
