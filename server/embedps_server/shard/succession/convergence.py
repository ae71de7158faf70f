"""When an heir is near enough to its sources for calls to wait for the rest, and how to get there."""

import math

# What is left changed since the last whole pass began. So it is little if that was no longer ago than this.
_NEAR_SECONDS = 0.35
# A pass that takes more than this share of the one before has gained too little.
_GAIN = 0.6
# Ids that calls may change for each row that is copied. Below the last, something else makes passes long.
_FIRST_PACE, _LAST_PACE = 1.0, 0.25


class Convergence:
    def __init__(self) -> None:
        self.passes, self._began, self._seconds = 0, -math.inf, math.inf
        # As in BequeathRequest.
        self.pace = 0.0
        self._is_stuck = False

    def note_pass(self, began: float, ended: float) -> None:
        seconds = ended - began
        if seconds <= _NEAR_SECONDS:
            self.pace, self._is_stuck = 0.0, False
        elif not (self.pace or self._is_stuck):
            self.pace = _FIRST_PACE
        elif self.pace and seconds > _GAIN * self._seconds:
            self._is_stuck = self.pace <= _LAST_PACE
            self.pace = 0.0 if self._is_stuck else self.pace / 2
        self.passes, self._began, self._seconds = self.passes + 1, began, seconds

    def is_near(self, now: float) -> bool:
        return self._is_stuck or now - self._began <= _NEAR_SECONDS
