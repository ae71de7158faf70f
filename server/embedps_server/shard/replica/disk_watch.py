"""Whether a replica's disk is fit for a primary."""

from collections.abc import Callable
from typing import Any

from embedps._core.clock import Clock
from embedps_server.log.folder import ShardFolder

# A write that takes this long has hung.
_HUNG_SECONDS = 10.0
_LEAST_PROBE_BYTES = 1 << 20
# A disk that passes the probe is unfit all the same if it has refused records in so many rounds in a row.
_MOST_REFUSED_ROUNDS = 3


class DiskWatch:
    """A backup is asked for little, so only a probe tells whether it would do better than its primary."""

    def __init__(self, folder: ShardFolder, clock: Clock) -> None:
        self._folder, self._clock = folder, clock
        # When each write that is under way began.
        self._writes: dict[object, float] = {}
        # The room that was last refused, until a probe finds it.
        self.refused_bytes = 0
        self._refused_rounds, self._failure = 0, ""

    @property
    def problem(self) -> str:
        """It never waits."""
        now = self._clock.monotonic()
        if now - min(self._writes.copy().values(), default=now) >= _HUNG_SECONDS:
            return f"a write in {self._folder.path} has hung for {_HUNG_SECONDS:g} s"
        return self._failure

    def over(self, write: Callable[..., None], *arguments: Any) -> None:
        self._writes[key := object()] = self._clock.monotonic()
        try:
            write(*arguments)
        finally:
            del self._writes[key]

    def probe(self, refusal: str, has_reserve: bool) -> bool:
        """Whether there is room. `refusal` is why a record was refused since the last probe, if one was."""
        self._refused_rounds = self._refused_rounds + 1 if refusal else 0
        failure = self._try_writing() or (
            "" if has_reserve else f"{self._folder.path} has no room for a snapshot"
        )
        if not failure:
            self.refused_bytes = 0
        self._failure = failure or (refusal if self._refused_rounds >= _MOST_REFUSED_ROUNDS else "")
        return not failure

    def _try_writing(self) -> str:
        try:
            self.over(self._allocate, max(self.refused_bytes, _LEAST_PROBE_BYTES))
        except FileNotFoundError:
            pass  # The folder is about to be written again.
        except OSError as error:
            return f"cannot write in {self._folder.path}: {error.strerror}"
        return ""

    def _allocate(self, size: int) -> None:
        disk, path = self._folder.disk, self._folder.path / "probe.tmp"
        fd = disk.create(path)
        try:
            disk.remove(path)
            disk.allocate(fd, 0, size)
        finally:
            disk.close(fd)
