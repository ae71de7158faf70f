"""A replica's chores, on an idle shard too."""

from collections.abc import Callable
from contextlib import suppress

from embedps._core.errors import Error
from embedps_server.machine.threads import Pause, Steps, Threads
from embedps_server.shard.replica.lifetime import Lifetime
from embedps_server.shard.replica.storage import ReplicaStorage
from embedps_server.shard.shard import Shard

_TEND_SECONDS = 1.0


class Upkeep:
    def __init__(
        self,
        shard: Shard,
        storage: ReplicaStorage,
        lifetime: Lifetime,
        is_busy: Callable[[], bool],
        threads: Threads,
    ) -> None:
        self._guarded, self._storage = shard.guarded, storage
        self._lifetime, self._is_busy = lifetime, is_busy
        self._tending, self._applying = threads.apart(), threads.apart()
        self._is_stopped = self._should_apply = False
        self._tending.start("tend", self._tend())
        self._applying.start("apply", self._apply())

    def _tend(self) -> Steps:
        """Writes the folder again if it is deleted, and finds out how the disk is."""
        guarded = self._guarded
        while True:
            yield Pause(lambda: self._is_stopped, _TEND_SECONDS)
            with suppress(Error, OSError), guarded.locked():
                if self._is_stopped:
                    return
                if guarded.state is not None and not self._is_busy():
                    self._storage.mend(guarded.state)
                    self._lifetime.store_if_needed(guarded.state.cluster)
            self._storage.probe()

    def apply_soon(self) -> None:
        self._should_apply = True
        self._applying.wake()

    def _apply(self) -> Steps:
        while not self._is_stopped:
            yield Pause(lambda: self._should_apply or self._is_stopped, None)
            self._should_apply = False
            self._guarded.catch_up(patience=0)

    def stop(self) -> None:
        self._is_stopped = True
        self._tending.wake()
        self._applying.wake()
