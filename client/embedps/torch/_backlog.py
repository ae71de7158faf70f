"""Steps whose pushes go on in the background, in order, while the trainer takes later ones."""

import atexit
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Sequence

from embedps._api.table import Table
from embedps._core.errors import Error, Unavailable
from embedps._transport import late_pushes
from embedps.torch._pushes import Pushes
from embedps.torch._ranks import Ranks, TermsByTable

# Kept alive, so that dropping an optimizer does not hide its failure.
_held_up: set["Backlog"] = set()
os.register_at_fork(after_in_child=_held_up.clear)


class Backlog:
    """Stands in for `Pushes`. A step that fails stays first in line, and holds up the others.

    Its error is raised only by a call that has to wait for it, which on all ranks is the same one. The main
    thread never takes the lock: see `_transport/threads.py`.
    """

    def __init__(self, owner: object, tables: Sequence[Table], staleness: int) -> None:
        self._owner, self._staleness = weakref.ref(owner), staleness
        self.connections = list(dict.fromkeys(table._connection for table in tables))
        self._line: deque[Pushes] = deque()
        # From `add` until `finish` puts it in line.
        self._newest: Pushes | None = None
        self._changed = threading.Condition()
        self._sending = False
        self._failure: Exception | None = None
        # Whether the trainer has been told of it. The next wait then tries again.
        self._reported = False
        self._ranks: Ranks | None = None
        late_pushes.register(self)

    @property
    def unfinished(self) -> bool:
        return self._newest is not None or len(self._line) > self._staleness

    def __bool__(self) -> bool:
        return self._newest is not None

    def add(
        self, tables: Sequence[Table], terms: TermsByTable, rates: Sequence[float], ranks: Ranks | None
    ) -> None:
        if ranks is not None and self._ranks is None:
            self._ranks = ranks.for_another_thread()
        pushes = Pushes()
        pushes.add(tables, terms, rates, ranks)
        self._newest = pushes

    def finish(self, _ranks: Ranks | None) -> None:
        """Return once no more steps are unconfirmed than may be."""
        self._shorten_to(self._staleness)

    def flush(self, _ranks: Ranks | None) -> None:
        self._shorten_to(0)

    def _shorten_to(self, length: int) -> None:
        uninterrupted = self.connections[0].uninterrupted
        if (failure := uninterrupted(self._wait, length, self._reported)) is not None:
            self._reported = True
            # A refusal is final, so the steps behind it need not wait for the trainer.
            if isinstance(failure, Error) and not isinstance(failure, Unavailable):
                uninterrupted(self._wait, len(self._line), True)
            raise failure

    def _wait(self, length: int, resume: bool) -> Exception | None:
        with self._changed:
            if resume:
                self._failure, self._reported = None, False
                _held_up.discard(self)
            if self._newest is not None:
                self._line.append(self._newest)
                self._newest = None
            if self._line and not self._sending and self._failure is None:
                self._sending = True
                try:
                    self.connections[0].in_background(self._send_all)
                except BaseException:
                    self._sending = False
                    raise
            self._changed.wait_for(lambda: len(self._line) <= length or not self._sending)
            return self._failure if len(self._line) > length else None

    def _send_all(self) -> None:
        while True:
            failure = None
            try:
                self._line[0].finish(self._ranks)
            except Exception as error:
                failure = error
            with self._changed:
                if failure is None:
                    self._line.popleft()
                else:
                    _held_up.add(self)
                    self._failure = failure
                self._sending = bool(self._line) and failure is None
                self._changed.notify_all()
                if not self._sending:
                    return

    def wait(self) -> None:
        self._holdup()

    def confirm(self) -> None:
        if (failure := self._holdup()) is not None:
            if self._owner() is None:
                raise self._give_up(failure)
            raise _like(failure, f"{self._describe()}; call the SparseOptimizer's flush() first")

    def end(self) -> None:
        reported = self._reported
        # Other ranks would have to try with it.
        if reported and self._ranks is None:
            self.connections[0].uninterrupted(self._wait, len(self._line), True)
        if (failure := self._holdup()) is not None:
            error = self._give_up(failure)
            if not reported:
                raise error
            warnings.warn(f"SparseOptimizer: {error}", RuntimeWarning, stacklevel=1)

    def _give_up(self, failure: Exception) -> Error:
        """Nobody can finish them any more, so they must not hold up every later save."""
        error = _like(failure, f"{self._describe()}, and are given up")
        self._line.clear()
        _held_up.discard(self)
        return error

    def _holdup(self) -> Exception | None:
        if self._newest is None and not self._line:
            return None
        return self.connections[0].uninterrupted(self._wait_for_those_in_line)

    def _wait_for_those_in_line(self) -> Exception | None:
        """Not for later ones, or a thread that exports could wait for as long as another trains."""
        with self._changed:
            last = self._newest if self._newest is not None else self._line[-1] if self._line else None
            self._wait(len(self._line) + 1, False)
            self._changed.wait_for(lambda: last not in self._line or not self._sending)
            return self._failure if last in self._line else None

    def _describe(self) -> str:
        return f"the pushes of {len(self._line)} step(s) are not confirmed ({self._failure})"


def _like(failure: Exception, message: str) -> Error:
    return Unavailable(message, failure.shards) if isinstance(failure, Unavailable) else Error(message)


@atexit.register
def _warn_of_failures() -> None:
    for backlog in _held_up.copy():
        warnings.warn(f"SparseOptimizer: {backlog._describe()}", RuntimeWarning, stacklevel=1)
