"""Time, handed to whatever waits or measures, so that a test can hand in its own."""

import time


class Clock:
    """The real one. All times are in seconds."""

    def monotonic(self) -> float:
        """For deadlines and durations; it never goes back."""
        return time.monotonic()

    def time(self) -> float:
        """Since the Unix epoch."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
