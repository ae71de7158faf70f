"""Asks whether the present shards are whole, off the path of the nodes' reports: one may be silent."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from embedps_server.launch.polling import Polling
from embedps_server.lineup import Lineup

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer

_FRESH_SECONDS = 2.0


class Wholeness:
    def __init__(self, coordinator: Callable[[], "CoordinatorServer | None"]) -> None:
        self._coordinator, self._is_wanted = coordinator, False
        # Under which lineup they last were, and when.
        self._seen: tuple[Lineup | None, float] = None, -math.inf
        self._polling = Polling(self._look)

    def _look(self) -> None:
        if self._is_wanted and (coordinator := self._coordinator()):
            self._is_wanted, lineup = False, coordinator.lineup()
            is_whole = coordinator.is_whole() and coordinator.lineup() == lineup
            self._seen = lineup, time.monotonic() if is_whole else -math.inf

    def was_seen_under(self, lineup: Lineup | None) -> bool:
        """It looks only when it is asked, so ask again."""
        self._is_wanted, (seen, at) = True, self._seen
        return seen == lineup and time.monotonic() < at + _FRESH_SECONDS

    def stop(self) -> None:
        self._polling.stop()
