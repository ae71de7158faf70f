"""What a directory asks of its policy. A policy knows slots, and nothing of ids or rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from embedps._core.jit import Ints, Slots
from embedps_server.store.eviction.recency import RecencyQueue
from embedps_server.store.index.entries import Entries
from embedps_server.store.slot_reader import Take

# Is shown slots before anything that an image has of them changes.
BeforeChange = Callable[[Slots], None]


class Progress(NamedTuple):
    """What a policy has beyond its rows' scores. An image's header keeps it."""

    sheltered: int = 0
    decay: int = 0


class Policy:
    """The directory keeps `queue` in order of use. No choice may depend on the slots' numbers.

    The constructor reserves all the room, and `adopt` comes next. The defaults are for one without scores.
    """

    bytes_per_slot = 0

    def __init__(self, slots: int, capacity: int) -> None:
        pass

    def adopt(self, queue: RecencyQueue, entries: Entries, order: Slots, progress: Progress) -> None:
        """Take on these slots, least recent first. `set_scores` has had those that have any."""
        self._queue = queue

    @property
    def progress(self) -> Progress:
        return Progress()

    def score_reader(self) -> Take | None:
        """Gives slots' scores as of now. A row with a lower one goes sooner, on any shard."""
        return None

    def set_scores(self, slots: Any, scores: Ints) -> None:
        pass

    def used(self, slots: Slots) -> None:
        """`slots` may hold ABSENT."""

    def admitted(self, slots: Slots) -> None:
        pass

    def removed(self, slots: Slots) -> None:
        """For any reason but `victims`."""

    def after_call(self, uses: int, before_change: BeforeChange) -> None:
        pass

    def resize(self, capacity: int, before_change: BeforeChange) -> None:
        pass

    def victims(self, entries: Entries, count: int, before_change: BeforeChange) -> Slots:
        """Take them off the queue. Those that the call under way has used come last."""
        raise NotImplementedError

    def hottest(self, entries: Entries, count: int) -> Slots:
        """Those that would go last, best first. `entries` ends with the last that was ever used."""
        raise NotImplementedError
