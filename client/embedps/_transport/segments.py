"""Shared memory that a shard on this host has created for this client."""

import fcntl
import math
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import grpc
import numpy as np

from embedps._core.jit import Bytes
from embedps._transport.retry import Deadline
from embedps._wire.segment_name import segment_name
from embedps.v1.shard_pb2 import OpenSegmentReply, SharedBuffer

# Smaller calls gain nothing; larger ones would pin too much memory.
LEAST_BYTES = 32 << 10
_MOST_BYTES = 256 << 20
_FIRST_BYTES = 256 << 10
_MOST_IDLE = 8
_PAUSE_AFTER_REFUSAL = 5.0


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
        self._turn = self._request_size = 0

    def put_request(self, data: list[Any]) -> None:
        end = 0
        for piece in data:
            self.memory[end : end + len(piece)] = np.frombuffer(piece, np.uint8)
            end += len(piece)
        self._request_size = end

    def begin_turn(self, shared: SharedBuffer) -> None:
        self._turn += 1
        shared.segment, shared.turn = self.number, self._turn
        shared.request_size, shared.reply_offset = self._request_size, _aligned(self._request_size)

    def reply_data(self) -> Bytes:
        return self.memory[_aligned(self._request_size) :]


def _aligned(size: int) -> int:
    return size + 63 & ~63


class SegmentPool:
    """A segment serves one call at a time, and comes back only if that call was answered."""

    def __init__(self, ask: Callable[[int, float], OpenSegmentReply]) -> None:
        self._ask = ask
        self._idle: list[Segment] = []
        self._same_host = self.is_closed = False
        self._not_before = -math.inf

    def take(self, data: list[Any], reply_bytes: int, deadline: Deadline) -> Segment | None:
        """A segment with this request in it, or None if the call should use plain messages."""
        segment = self._take(_aligned(sum(map(len, data))) + reply_bytes, deadline)
        if segment is not None:
            segment.put_request(data)
        return segment

    def _take(self, size: int, deadline: Deadline) -> Segment | None:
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

    def _open(self, size: int, deadline: Deadline) -> Segment | None:
        now = deadline.clock.monotonic()
        if now < self._not_before:
            return None
        try:
            segment = Segment(self._ask(min(size, _MOST_BYTES), min(deadline.left() / 4, 2.0)))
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
        if self.is_closed:
            self.reset()

    def works(self, deadline: Deadline) -> bool:
        if segment := self._take(1, deadline):
            self.give_back(segment)
        return segment is not None

    def reset(self) -> None:
        """The shard may have restarted, here or elsewhere."""
        self._idle = []
        self._not_before = -math.inf
