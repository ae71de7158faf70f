"""Protobuf messages whose large `data` field is neither copied in nor copied out.

`pack` writes field 1 twice: empty, then with a five-byte length. Any protobuf parser keeps the second,
and its bytes start at offset 8, so arrays can be read in place. Messages from generated stubs are
parsed the ordinary way.
"""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from embedps._errors import InvalidArgument
from embedps._jit import Bytes

_PREFIX = b"\x0a\x00\x0a"
_START = 8


def pack(message: Any, data: Bytes | None) -> list[Any]:
    """The pieces of `message` serialized with `data` as its field 1."""
    if data is None:
        return [message.SerializeToString()]
    size = len(data)
    length = bytes([size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)] + [size >> 28])
    return [_PREFIX + length, data, message.SerializeToString()]


def unpack(kind: Any, raw: bytes | Bytes) -> tuple[Any, Bytes]:
    """The message and its data. The message's own `data` field is left empty."""
    view = memoryview(raw)  # type: ignore[arg-type]
    data, rest = view[:0], view
    if len(view) >= _START and view[:3] == _PREFIX:
        a, b, c, d, e = view[3:_START]
        end = _START + (a & 0x7F | (b & 0x7F) << 7 | (c & 0x7F) << 14 | (d & 0x7F) << 21 | e << 28)
        if a & b & c & d & 0x80 and e < 0x80 and end <= len(view):
            data, rest = view[_START:end], view[end:]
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
