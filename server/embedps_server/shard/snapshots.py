"""When a shard takes a snapshot."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from embedps_server.machine.threads import Pause, Steps, Threads
from embedps_server.shard.captures import Captures
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.snapshot_writer import SnapshotWriter
from embedps_server.store.capture import Abandoned
from embedps_server.store.state import ShardState

_log = logging.getLogger("embedps")

# A snapshot is due when the journal is this many times the state, and at least MIN_JOURNAL_BYTES.
JOURNAL_RATIO = 1.5
MIN_JOURNAL_BYTES = 32 << 20
# It is also due when tables have shrunk by a quarter, and at least this much.
_LEAST_SHRINKAGE_BYTES = 1 << 20
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0


def _journal_limit(state_bytes: int, rarity: float = 1) -> int:
    return max(int(rarity * JOURNAL_RATIO * state_bytes), MIN_JOURNAL_BYTES)


def _has_shrunk(before: int, now: int) -> bool:
    return before - now >= max(before // 4, _LEAST_SHRINKAGE_BYTES)


class Snapshots:
    """One worker takes them, beside the calls. The shard's lock guards the counts."""

    def __init__(
        self,
        guarded: GuardedState,
        captures: Captures,
        threads: Threads,
        begin: Callable[[ShardState, ExitStack], SnapshotWriter],
        rarity: Callable[[], float],
    ) -> None:
        """`rarity` multiplies the journal between two."""
        self._rarity = rarity
        self._guarded, self._captures, self._threads, self._begin = guarded, captures, threads, begin
        self.taken = 0
        # Why the last one failed, until one is taken.
        self.failure = ""
        # What recovery would read beyond the last snapshot, and how far that may grow unexamined.
        self.backlog = self._next_look = 0
        # The most that the state has been seen to take since that snapshot's instant.
        self.peak_bytes = 0
        self._writer: SnapshotWriter | None = None
        # The backlog at the instant of the snapshot being written.
        self._covered = 0
        self._due = self._worth_retrying = self._working = False

    @property
    def idle(self) -> bool:
        return not self._due and self._writer is None

    @property
    def lag(self) -> float:
        """From 1 on, the journal is growing faster than a snapshot is being written."""
        writer = self._writer
        if writer is None or writer.published:
            return 0.0
        # In step with the snapshot, so that calls wait often and briefly, and not once until its end.
        allowed = max(_journal_limit(writer.state_bytes) * (1 + 3 * writer.progress) / 4, MIN_JOURNAL_BYTES)
        return (self.backlog - self._covered) / allowed

    def start(self) -> None:
        self._working = True
        self._threads.start("snapshots", self._work())

    def request(self) -> None:
        if not self._due:
            self._due = True
            self._threads.wake()

    def after_record(self, state: ShardState) -> None:
        if self.backlog >= self._next_look:
            self._look(state)

    def after_shrinking(self, state: ShardState, size_before: int, disk_is_full: bool) -> None:
        size, self.peak_bytes = state.bytes, max(self.peak_bytes, size_before)
        if self._writer is not None and _has_shrunk(self._writer.state_bytes, size):
            self._writer.abandon("tables shrank")
        if size < size_before and (disk_is_full or _has_shrunk(self.peak_bytes, size)):
            self._worth_retrying, self._due = True, True
            self._threads.wake()
        self._look(state)

    def _look(self, state: ShardState) -> None:
        size = state.bytes
        limit = _journal_limit(size, self._rarity())
        self.peak_bytes = max(self.peak_bytes, size)
        if self.backlog - self._covered + self.peak_bytes - size >= limit:
            self.request()
        self._next_look = self.backlog + limit // 32

    def _work(self) -> Steps:
        guarded, delay = self._guarded, 0.0
        try:
            while not guarded.closed:
                yield Pause(lambda: guarded.closed or (self._due and not guarded.cloning), None)
                self._worth_retrying = False
                try:
                    yield from self.take(unless_closed=True)
                    delay, self.failure = 0.0, ""
                    continue
                except Abandoned as why:
                    _log.info("gave a snapshot up: %s", str(why))
                except Exception as error:
                    self.failure = f"no snapshot can be taken, so the journal grows: {error!r}"
                    _log.error("%s", self.failure)
                delay = min(max(2 * delay, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
                yield Pause(lambda: guarded.closed or self._worth_retrying, delay)
        finally:
            self._working = False

    def take(self, unless_closed: bool = False) -> Steps:
        """For the worker, or for whoever knows that it has stopped."""
        guarded, peak_bytes = self._guarded, 0
        try:
            with ExitStack() as cleanup:
                with self._captures.timed_lock():
                    if guarded.cloning or (guarded.closed and unless_closed):
                        return
                    if guarded.state is None:
                        self._due = False
                        return
                    self._writer = writer = self._begin(guarded.state, cleanup)
                    peak_bytes, self.peak_bytes = self.peak_bytes, writer.state_bytes
                    self._covered, self._due = self.backlog, False
                yield from writer.steps()
        finally:
            with guarded.locked():
                if self._writer is not None and self._writer.published:
                    self.backlog -= self._covered
                    self.taken += 1
                elif self._writer is not None:
                    self._due, self.peak_bytes = True, max(self.peak_bytes, peak_bytes)
                self._writer, self._covered, self._next_look = None, 0, 0

    def wait_until_stopped(self) -> None:
        """Once the state is closed."""
        self._threads.wake()
        self._threads.wait(lambda: not self._working)

    def wait_for_writer(self) -> None:
        self._threads.wait(lambda: self._writer is None)
