"""The container of every stored file: a header, then checksummed frames. See docs/formats.md."""

import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from embedps._core.errors import DataLoss, InvalidArgument
from embedps._core.jit import Bytes
from embedps_server.log.kinds import MESSAGE
from embedps_server.machine.disk import CACHE_WINDOW_BYTES, Disk

VERSION = 2
_MAGIC = b"embedps\n"
_FILE_HEADER = struct.Struct("<8s4sIQ")  # magic, file type, version, number
_FRAME_HEADER = struct.Struct("<IIQQ")  # kind, message size, data size, checksum of both
_SEAL = struct.Struct("<Q")
HEADER_BYTES = 32
NO_DATA: Bytes = np.empty(0, np.uint8)


# Told how many more bytes have been moved.
Progress = Callable[[int], None]


class Frame(NamedTuple):
    kind: int
    message: bytes
    data: Bytes
    # Of the message and the data, wherever they lie.
    checksum: int

    @classmethod
    def of(cls, kind: int, message: bytes = b"", data: Bytes = NO_DATA) -> "Frame":
        return cls(kind, message, data, checksum(data.data, checksum(message)))

    @property
    def size(self) -> int:
        return HEADER_BYTES + len(self.message) + len(self.data)


class Torn(DataLoss):
    """The file ends too early."""


def sealed(header: bytes, seed: int) -> bytes:
    return header + _SEAL.pack(checksum(header, seed))


def seal_of(header: bytes) -> int:
    return _SEAL.unpack_from(header, HEADER_BYTES - _SEAL.size)[0]


def frame_header(frame: Frame, seed: int) -> bytes:
    """`seed` stands for the frame's place, so that it is valid only where it was written."""
    return sealed(_FRAME_HEADER.pack(frame.kind, len(frame.message), len(frame.data), frame.checksum), seed)


class FrameWriter:
    """Appends to an open file, of which `size` bytes are written. It frees the cached pages as it goes."""

    def __init__(self, disk: Disk, path: Path, fd: int, size: int = 0) -> None:
        self._disk, self.path, self.fd, self.size = disk, path, fd, size
        self._cached_from = size

    def begin(self, file_type: bytes, number: int) -> None:
        """`number` ties the file to its name or owner, so that one put in another's place is noticed."""
        self._disk.write(self.fd, [sealed(_FILE_HEADER.pack(_MAGIC, file_type, VERSION, number), 0)], 0)
        self.size = max(self.size, HEADER_BYTES)

    def append(self, kind: int, message: bytes = b"", data: Bytes = NO_DATA) -> None:
        self.write(Frame.of(kind, message, data))

    def write(self, frame: Frame) -> None:
        self.uncache_beyond(CACHE_WINDOW_BYTES)
        self._disk.write(self.fd, [frame_header(frame, self.size), frame.message, frame.data], self.size)
        self.size += frame.size

    def uncache_beyond(self, cached_bytes: int, sync: bool = False) -> None:
        if self.size - self._cached_from >= cached_bytes:
            if sync:
                self.sync()
            self._disk.uncache(self.fd, self.size)
            self._cached_from = self.size

    def sync(self) -> None:
        self._disk.sync(self.fd)

    def close(self) -> None:
        self._disk.close(self.fd)


@contextmanager
def new_file(disk: Disk, path: Path, file_type: bytes, number: int) -> Iterator[FrameWriter]:
    """A file written in one go. It is removed if that fails."""
    try:
        with closing(FrameWriter(disk, path, disk.create(path))) as writer:
            writer.begin(file_type, number)
            yield writer
    except Exception:
        disk.remove(path)
        raise


class FrameReader:
    """Reads a stream with `read` and `readinto`. Nothing is returned before its checksum has passed."""

    def __init__(self, stream: Any, name: str, file_type: bytes, number: int) -> None:
        self._stream, self.name = stream, name
        # The end of the last whole frame.
        self.offset = 0
        # What the next seal is seeded with, in a file where that is not the offset.
        self.chained_seed: int | None = None
        header = self._header()
        if header is None:
            raise Torn(f"{name} is empty")
        magic, its_type, version, its_number = _FILE_HEADER.unpack_from(header)
        if magic == _MAGIC and version > VERSION:
            raise InvalidArgument(f"{name} has format version {version}; this release reads up to {VERSION}")
        if (magic, its_type, its_number) != (_MAGIC, file_type, number):
            raise self.damaged("it is another file")
        self.offset, self.version = HEADER_BYTES, version

    def damaged(self, why: str) -> DataLoss:
        return DataLoss(f"{self.name} is damaged at byte {self.offset}: {why}")

    def torn(self) -> Torn:
        return Torn(f"{self.name} is cut short after byte {self.offset}")

    def _header(self) -> bytes | None:
        header = self._stream.read(HEADER_BYTES)
        if not header:
            return None
        if len(header) < HEADER_BYTES:
            raise self.torn()
        if header != sealed(
            header[: -_SEAL.size], self.offset if self.chained_seed is None else self.chained_seed
        ):
            raise self.damaged("a header's checksum does not match")
        return header

    def next(self) -> Frame | None:
        """The next frame, or None at the end of the file."""
        header = self._header()
        if header is None:
            return None
        kind, message_size, data_size, expected = _FRAME_HEADER.unpack_from(header)
        message, data = self._stream.read(message_size), np.empty(data_size, np.uint8)
        if len(message) < message_size or (data_size and self._stream.readinto(data) < data_size):
            raise self.torn()
        if (frame := Frame.of(kind, message, data)).checksum != expected:
            raise self.damaged("a record's checksum does not match")
        self.offset += HEADER_BYTES + message_size + data_size
        if self.chained_seed is not None:
            self.chained_seed = seal_of(header)
        return frame

    def expect(self, kind: int) -> Frame:
        frame = self.next()
        if frame is None:
            raise self.torn()
        if frame.kind != kind:
            raise self.damaged(f"expected a record of kind {kind}, got {frame.kind}")
        return frame

    def message(self, message_type: Any) -> Any:
        return message_type.FromString(self.expect(MESSAGE).message)


def open_stream(disk: Disk, path: Path) -> BinaryIO:
    try:
        return disk.read(path)
    except FileNotFoundError:
        raise DataLoss(f"{path} is missing") from None


@contextmanager
def open_file(disk: Disk, path: Path, file_type: bytes, number: int) -> Iterator[FrameReader]:
    with open_stream(disk, path) as stream:
        yield FrameReader(stream, str(path), file_type, number)
