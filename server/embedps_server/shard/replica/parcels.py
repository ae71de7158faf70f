"""Records as the data of shipments, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

from embedps._core.errors import Unavailable
from embedps._core.jit import Bytes
from embedps.v1.replication_pb2 import Shipment
from embedps_server.log.frames import Frame

# Of data in one shipment.
PIECE_BYTES = 8 << 20
_ALIGNMENT = 64
_ZEROS = bytes(_ALIGNMENT)


def shipments_of(frames: Sequence[Frame], first: int) -> Iterator[tuple[Shipment, list[Any]]]:
    """Each with its data, as buffers that are not copied."""
    buffers: list[Any] = []
    for frame in frames:
        buffers += [
            frame.data,
            frame.message + _ZEROS[: -(len(frame.data) + len(frame.message)) % _ALIGNMENT],
        ]
    size, offset = sum(map(len, buffers)), 0
    while size - offset > PIECE_BYTES:
        piece, room = [], PIECE_BYTES
        while room:
            buffer = memoryview(buffers[0])
            piece.append(buffer[:room])
            buffers[:1] = [buffer[room:]] if len(buffer) > room else []
            room -= len(piece[-1])
        yield Shipment(offset=offset, size=size), piece
        offset += PIECE_BYTES
    last = Shipment(offset=offset, size=size, first=first)
    for kind, message, data, checksum in frames:
        last.records.add(kind=kind, message_size=len(message), data_size=len(data), checksum=checksum)
    yield last, buffers


def frames_of(shipment: Shipment, data: Bytes) -> list[Frame]:
    """`data` is the whole."""
    frames, start = [], 0
    for record in shipment.records:
        middle = start + record.data_size
        stop = middle + record.message_size
        frames.append(Frame.of(record.kind, data[middle:stop].tobytes(), data[start:middle]))
        if frames[-1].checksum != record.checksum:
            raise Unavailable(f"record {shipment.first + len(frames) - 1} was damaged on its way")
        start = stop + -stop % _ALIGNMENT
    return frames
