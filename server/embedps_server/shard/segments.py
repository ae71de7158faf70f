"""Shared memory for clients on this host.

A segment is a memfd, so it has no name to leave behind, and is sealed, so a client cannot shrink it under
the shard. The client holds a flock on it; a segment that nobody has locked is freed.
"""

import fcntl
import mmap
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from embedps._core.errors import CapacityExceeded, InvalidArgument, Unavailable
from embedps._core.jit import Bytes
from embedps._wire.segment_name import segment_name
from embedps.v1.shard_pb2 import OpenSegmentReply, SharedBuffer
from embedps_server.machine import memfd

MAX_SEGMENTS = 256
# How long a client has to lock a new segment, and how often the shard looks for abandoned ones.
_GRACE_SECONDS = 2.0
_SWEEP_SECONDS = 0.5


class _Segment:
    def __init__(self, number: int, size: int) -> None:
        self.fd = memfd.create_sealed(segment_name(number), size)
        try:
            self.memory = np.frombuffer(mmap.mmap(self.fd, size), np.uint8)
        except OSError:
            os.close(self.fd)
            raise
        self.created = time.monotonic()
        # Held through a call. Guards `turn`.
        self.busy = threading.Lock()
        self.turn = 0

    def abandoned(self) -> bool:
        if not self.turn and time.monotonic() - self.created < _GRACE_SECONDS:
            return False
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


class Segments:
    def __init__(self, room: int) -> None:
        self._room = room
        self._segments: dict[int, _Segment] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        threading.Thread(target=self._sweep_until_stopped, name="embedps-segments", daemon=True).start()

    def open(self, size: int) -> OpenSegmentReply:
        if not size:
            raise InvalidArgument("size: expected at least 1 byte")
        with self._lock:
            taken = sum(len(segment.memory) for segment in self._segments.values())
            if taken + size > self._room or len(self._segments) >= MAX_SEGMENTS:
                raise CapacityExceeded(f"no room for {size:,} more bytes of shared memory")
            number = secrets.randbits(64)
            try:
                segment = self._segments[number] = _Segment(number, size)
            except OSError as error:
                raise CapacityExceeded(f"cannot create shared memory: {error.strerror}") from error
            return OpenSegmentReply(segment=number, pid=os.getpid(), fd=segment.fd)

    @contextmanager
    def use(self, shared: SharedBuffer) -> Iterator[tuple[Bytes, Bytes]]:
        """A private copy of the request's data, and the room for the reply's, which is never read."""
        segment = self._segments.get(shared.segment)
        if segment is None:
            raise Unavailable("this shared memory segment is gone")
        if shared.reply_offset % 64 or not shared.request_size <= shared.reply_offset <= len(segment.memory):
            raise InvalidArgument(f"shared: expected aligned places within {len(segment.memory):,} bytes")
        with segment.busy:
            if shared.turn <= segment.turn:
                raise Unavailable(f"turn {shared.turn} of this shared memory segment is over")
            segment.turn = shared.turn
            yield segment.memory[: shared.request_size].copy(), segment.memory[shared.reply_offset :]

    def _sweep_until_stopped(self) -> None:
        while not self._stopped.wait(_SWEEP_SECONDS):
            self._free(everything=False)

    def _free(self, everything: bool) -> None:
        with self._lock:
            for number, segment in list(self._segments.items()):
                if everything or segment.abandoned():
                    # A call that still uses it keeps the mapping alive.
                    os.close(self._segments.pop(number).fd)

    def close(self) -> None:
        self._stopped.set()
        self._free(everything=True)
