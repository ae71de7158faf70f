"""The memory that sockets' messages may take at a time, and who waits for it."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Holder = TypeVar("Holder", bound=Hashable)

# Smaller requests are not counted, and pass the line.
_SMALL_BYTES = 64 << 10


class MessageRoom(Generic[Holder]):
    """First come, first served. Only replies that are slow to leave can take it beyond its size."""

    def __init__(self, size: int, admit: Callable[[Holder], None]) -> None:
        self._left, self._admit = size, admit
        self._held: dict[Holder, int] = {}
        self._line: deque[tuple[Holder, int]] = deque()
        self._lock = threading.Lock()

    def take(self, holder: Holder, size: int) -> bool:
        """If it returns False, `wait` must follow."""
        if size <= _SMALL_BYTES:
            return self._left >= 0
        with self._lock:
            if fits := not self._line and size <= self._left:
                self._hold(holder, size)
            return fits

    def wait(self, holder: Holder, size: int) -> None:
        """`admit` is called once it has the room."""
        with self._lock:
            if size <= _SMALL_BYTES:
                self._line.appendleft((holder, 0))
            else:
                self._line.append((holder, size))
            self._move_line()

    def set_held(self, holder: Holder, size: int) -> None:
        """In place of what it held, whether there is room or not."""
        if size or holder in self._held:
            with self._lock:
                self._hold(holder, size)
                self._move_line()

    def in_the_way(self) -> list[Holder]:
        with self._lock:
            return list(self._held) if self._line or self._left < 0 else []

    def _hold(self, holder: Holder, size: int) -> None:
        self._left += self._held.pop(holder, 0) - size
        if size:
            self._held[holder] = size

    def _move_line(self) -> None:
        while self._line and self._line[0][1] <= self._left:
            holder, size = self._line.popleft()
            self._hold(holder, size)
            self._admit(holder)
