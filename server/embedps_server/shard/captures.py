"""The captures that a shard is reading, for snapshots, checkpoints and clones, between its calls."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from embedps_server.machine.machine import Machine
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.store.capture import Capture, Piece
from embedps_server.store.table import Table

# Calls may set aside this share of a capture's tables before they wait for it.
_ASIDE_SHARE, _LEAST_ASIDE_BYTES = 16, 32 << 20


def _lag(capture: Capture) -> float:
    return capture.bytes_aside / max(capture.table_bytes // _ASIDE_SHARE, _LEAST_ASIDE_BYTES)


class Captures:
    def __init__(self, guarded: GuardedState, machine: Machine) -> None:
        self._guarded, self._clock, self._threads = guarded, machine.clock, machine.threads
        # Each with whether it may be given up. Replaced, never edited, so `lag` needs no lock.
        self._open: dict[Capture, bool] = {}
        # The longest that a call can have waited for one.
        self.longest_stall = 0.0

    @property
    def lag(self) -> float:
        """From 1 on, calls are changing rows faster than they are being read."""
        return max(map(_lag, self._open), default=0.0)

    def note_stall(self, began: float) -> None:
        self.longest_stall = max(self.longest_stall, self._clock.monotonic() - began)

    @contextmanager
    def timed_lock(self) -> Iterator[None]:
        with self._guarded.locked():
            began = self._clock.monotonic()
            yield
            self.note_stall(began)

    def begin(self, tables: Sequence[Table], cleanup: ExitStack, expendable: bool = True) -> Capture:
        """Under the lock. It ends with `cleanup`, which must close without the lock."""
        capture = Capture(tables)
        cleanup.callback(self._end, capture)
        self._open = self._open | {capture: expendable}
        return capture

    def pieces(self, capture: Capture) -> Iterator[Piece]:
        while True:
            with self.timed_lock():
                piece = capture.next_piece()
            if piece is None:
                return
            yield piece

    def _end(self, capture: Capture) -> None:
        with self._guarded.locked():
            capture.close()
            self._open = {each: expendable for each, expendable in self._open.items() if each is not capture}
        self._threads.wake()

    def abandon_lagging(self) -> None:
        with self._guarded.locked():
            for capture, expendable in self._open.items():
                if expendable and _lag(capture) >= 1:
                    capture.close("the disk is too slow for the rate at which rows change")

    def abandon_all(self, why: str) -> None:
        """Under the lock."""
        for capture in self._open:
            capture.close(why)
