"""Shared memory that a shard on this host has created for this client."""

import fcntl
import math
import mmap
import os
import time
import weakref
from collections.abc import Callable

import grpc
import numpy as np

from embedps._jit import Bytes
from embedps.v1.shard_pb2 import OpenSegmentReply

# Smaller calls gain nothing; larger ones would pin too much memory.
LEAST_BYTES = 32 << 10
_MOST_BYTES = 256 << 20
_FIRST_BYTES = 256 << 10
_MOST_IDLE = 8
_PAUSE_AFTER_REFUSAL = 5.0


def segment_name(number: int) -> str:
    return f"embedps-{number:016x}"


class Segment:
    """Mapped until it is dropped. Its lock tells the shard that we are still there."""

    def __init__(self, offer: OpenSegmentReply) -> None:
        path = f"/proc/{offer.pid}/fd/{offer.fd}"
        # On another host, or in another container, that pid is some other process.
        if os.readlink(path) != f"/memfd:{segment_name(offer.segment)} (deleted)":
            raise FileNotFoundError(path)
        fd = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, fd)
        if os.fstat(fd).st_uid != os.geteuid():
            raise PermissionError(path)
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self.number = offer.segment
        self.memory: Bytes = np.frombuffer(mmap.mmap(fd, 0), np.uint8)
        self.turn = 0


class SegmentPool:
    """A segment serves one call at a time, and comes back only if that call was answered."""

    def __init__(self, ask: Callable[[int, float], OpenSegmentReply]) -> None:
        self._ask = ask
        self._idle: list[Segment] = []
        self._same_host = False
        self._not_before = 0.0

    def take(self, size: int, deadline: float) -> Segment | None:
        """A segment of at least `size` bytes, or None if the call should use plain messages."""
        if size > _MOST_BYTES:
            return None
        try:
            segment = self._idle.pop()
            if len(segment.memory) >= size:
                return segment
        except IndexError:
            pass
        # A small one first, so that a remote shard sets little memory aside in vain.
        if not self._same_host and size > _FIRST_BYTES and self._open(_FIRST_BYTES, deadline) is None:
            return None
        return self._open(max(1 << (size + size // 8).bit_length(), _FIRST_BYTES), deadline)

    def _open(self, size: int, deadline: float) -> Segment | None:
        now = time.monotonic()
        if now < self._not_before:
            return None
        try:
            segment = Segment(self._ask(min(size, _MOST_BYTES), min((deadline - now) / 4, 2.0)))
        except grpc.RpcError as failure:
            no_room = failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            self._not_before = now + (_PAUSE_AFTER_REFUSAL if no_room else 0)
            return None
        except (OSError, ValueError):  # The latter if the channel has been closed.
            self._not_before = now + _PAUSE_AFTER_REFUSAL if self._same_host else math.inf
            return None
        self._same_host = True
        return segment

    def give_back(self, segment: Segment) -> None:
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(segment)

    def works(self, deadline: float) -> bool:
        if segment := self.take(1, deadline):
            self.give_back(segment)
        return segment is not None

    def reset(self) -> None:
        """The shard may have restarted, here or elsewhere."""
        self._idle = []
        self._not_before = 0.0
