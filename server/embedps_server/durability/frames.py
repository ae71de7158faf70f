"""The container of every stored file: a header, then checksummed frames. See docs/formats.md."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from embedps._errors import DataLoss, InvalidArgument
from embedps._jit import Bytes
from embedps_server.durability import disk, page_cache

VERSION = 1
_MAGIC = b"embedps\n"
_FILE_HEADER = struct.Struct("<8s4sIQ")  # magic, file type, version, number
_FRAME_HEADER = struct.Struct("<IIQQ")  # kind, message size, data size, checksum of both
_SEAL = struct.Struct("<Q")
HEADER_BYTES = 32
NO_DATA: Bytes = np.empty(0, np.uint8)

# Frame kinds. Those of calls for rows are in store/calls.py.
REGISTER, COMMIT, CONTINUED, MESSAGE, CHUNK = range(16, 21)


class Frame(NamedTuple):
    kind: int
    message: bytes
    data: Bytes


class Torn(DataLoss):
    """The file ends inside a frame. At the end of the newest journal, that is a crash and no loss."""


def _sealed(header: bytes, offset: int) -> bytes:
    # Seeded with its offset, so that a frame is valid only where it was written.
    return header + _SEAL.pack(checksum(header, offset))


class FrameWriter:
    """With `in_place` it writes over a scratch file's cached pages; otherwise it frees pages as it goes."""

    def __init__(self, path: Path, fd: int, size: int, in_place: bool = False) -> None:
        self.path, self.fd, self.size = path, fd, size
        self._next_release = math.inf if in_place else size + page_cache.WINDOW_BYTES

    @classmethod
    def create(cls, path: Path, file_type: bytes, number: int, in_place: bool = False) -> "FrameWriter":
        """`number` ties the file to its name or owner, so that one put in another's place is noticed."""
        writer = cls(path, disk.create(path, in_place), HEADER_BYTES, in_place)
        try:
            disk.write(writer.fd, [_sealed(_FILE_HEADER.pack(_MAGIC, file_type, VERSION, number), 0)], 0)
        except BaseException:
            writer.close()
            raise
        return writer

    def append(self, kind: int, message: bytes = b"", data: Bytes = NO_DATA) -> None:
        header = _FRAME_HEADER.pack(kind, len(message), len(data), checksum(data.data, checksum(message)))
        self.release_if_due()
        disk.write(self.fd, [_sealed(header, self.size), message, data], self.size)
        self.size += HEADER_BYTES + len(message) + len(data)

    def release_if_due(self, sooner_by: int = 0) -> None:
        if self.size + sooner_by >= self._next_release:
            page_cache.release(self.fd, self.size)
            self._next_release = self.size + page_cache.WINDOW_BYTES

    def close(self) -> None:
        os.close(self.fd)


@contextmanager
def new_file(path: Path, file_type: bytes, number: int, in_place: bool = False) -> Iterator[FrameWriter]:
    """A file written in one go. It is removed if that fails."""
    try:
        writer = FrameWriter.create(path, file_type, number, in_place)
        try:
            yield writer
            if in_place:
                disk.truncate(writer.fd, writer.size)
        finally:
            writer.close()
    except Exception:
        disk.remove(path)
        raise


class FrameReader:
    """Reads a stream with `read` and `readinto`. Nothing is returned before its checksum has passed."""

    def __init__(self, stream: Any, name: str, file_type: bytes, number: int) -> None:
        self._stream, self.name = stream, name
        # The end of the last whole frame.
        self.offset = 0
        header = self._header()
        if header is None:
            raise Torn(f"{name} is empty")
        magic, its_type, version, its_number = _FILE_HEADER.unpack(header)
        if magic == _MAGIC and version > VERSION:
            raise InvalidArgument(f"{name} has format version {version}; this release reads up to {VERSION}")
        if (magic, its_type, its_number) != (_MAGIC, file_type, number):
            raise self.damaged("it is another file")
        self.offset = HEADER_BYTES

    def damaged(self, why: str) -> DataLoss:
        return DataLoss(f"{self.name} is damaged at byte {self.offset}: {why}")

    def _torn(self) -> Torn:
        return Torn(f"{self.name} is cut short after byte {self.offset}")

    def _header(self) -> bytes | None:
        sealed = self._stream.read(HEADER_BYTES)
        if not sealed:
            return None
        if len(sealed) < HEADER_BYTES:
            raise self._torn()
        if sealed != _sealed(sealed[: -_SEAL.size], self.offset):
            raise self.damaged("a header's checksum does not match")
        return sealed[: -_SEAL.size]

    def next(self) -> Frame | None:
        """The next frame, or None at the end of the file."""
        header = self._header()
        if header is None:
            return None
        kind, message_size, data_size, expected = _FRAME_HEADER.unpack(header)
        message, data = self._stream.read(message_size), np.empty(data_size, np.uint8)
        if len(message) < message_size or (data_size and self._stream.readinto(data) < data_size):
            raise self._torn()
        if checksum(data.data, checksum(message)) != expected:
            raise self.damaged("a record's checksum does not match")
        self.offset += HEADER_BYTES + message_size + data_size
        return Frame(kind, message, data)

    def expect(self, kind: int) -> Frame:
        frame = self.next()
        if frame is None:
            raise self._torn()
        if frame.kind != kind:
            raise self.damaged(f"expected a record of kind {kind}, got {frame.kind}")
        return frame

    def message(self, message_type: Any) -> Any:
        return message_type.FromString(self.expect(MESSAGE).message)


@contextmanager
def open_file(path: Path, file_type: bytes, number: int) -> Iterator[FrameReader]:
    try:
        stream = page_cache.ReadOnce(path)
    except FileNotFoundError:
        raise DataLoss(f"{path} is missing") from None
    with stream:
        yield FrameReader(stream, str(path), file_type, number)
