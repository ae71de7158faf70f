"""Protobuf messages whose large `data` field is neither copied in nor copied out.

`pack` writes field 1 twice: empty, then with a five-byte length. Any protobuf parser keeps the second,
and its bytes start at offset 8, so arrays can be read in place. Messages from generated stubs are
parsed the ordinary way.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from embedps._errors import InvalidArgument
from embedps._jit import Bytes

_PREFIX = b"\x0a\x00\x0a"
_START = 8
# Below this, copying the data costs less than avoiding it.
_LEAST_IN_PLACE = 256 << 10
# For a message's other fields.
_ROOM = 2048

# Python's C API lets the maker of a `bytes` fill it in. gRPC takes no other type.
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def _opening(size: int) -> bytes:
    """The message up to its data: the prefix, then `size` as a varint padded to five bytes."""
    return _PREFIX + bytes([size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)] + [size >> 28])


def pack(message: Any, data: Bytes | None) -> list[Any]:
    """The pieces of `message` serialized with `data` as its field 1."""
    if data is None:
        return [message.SerializeToString()]
    return [_opening(len(data)), data, message.SerializeToString()]


class Payload:
    """A message's `data`, to be filled. If it is large, it lies within the bytes that will be sent."""

    _raw: bytes | None = None

    def __init__(self, size: int) -> None:
        if size < _LEAST_IN_PLACE:
            self.data: Bytes = np.empty(size, np.uint8)
            return
        self._raw = raw = _unfilled_bytes(None, _START + size + _ROOM)
        fixed = np.frombuffer(raw, np.uint8)
        writable = fixed.__array_interface__ | {"data": (fixed.ctypes.data, False)}
        self._whole = np.asarray(SimpleNamespace(__array_interface__=writable, owner=raw))
        self.data = self._whole[_START : _START + size]

    def pack(self, message: Any) -> list[Any]:
        """As `pack`. Bytes that have been handed out never change, so only the first time is in place."""
        raw, self._raw = self._raw, None
        if raw is None or message.ByteSize() > _ROOM:
            return pack(message, self.data)
        fields, whole = message.SerializeToString(), self._whole.data
        # Unused room becomes zeros at the end of the data.
        whole[-_ROOM:] = fields.rjust(_ROOM, b"\0")
        whole[:_START] = _opening(len(raw) - _START - len(fields))
        return [raw]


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
