"""A step that is taken again and again, on a thread of its own."""

import logging
import threading
from collections.abc import Callable

from embedps._core.errors import Error

log = logging.getLogger("embedps")

_POLL_S = 0.1
_RETRY_S = 0.5
# A step may wait for an etcd that is away.
_PATIENCE_S = 3.0


class Polling:
    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        # Guards the counts of steps, and the flag.
        self._changed = threading.Condition()
        self._begun = self._ended = self._wanted = 0
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="embedps-polling", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        said = ""
        while not self._is_stopped:
            with self._changed:
                self._begun += 1
            try:
                self._step()
                said = ""
            except Exception as error:
                if said != (said := repr(error)):
                    log.warning(
                        "cannot place the replicas yet: %s", error, exc_info=not isinstance(error, Error)
                    )
            with self._changed:
                self._ended += 1
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self._is_stopped or self._wanted > self._ended, _RETRY_S if said else _POLL_S
                )

    def catch_up(self) -> bool:
        """Has a whole step taken from now on. False if that takes too long."""
        with self._changed:
            self._wanted = wanted = self._begun + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_stopped or self._ended >= wanted, _PATIENCE_S)
            return self._ended >= wanted

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        self._thread.join(_PATIENCE_S)
