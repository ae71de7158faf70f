"""A module's lookup, made at once or ahead of its forward pass."""

from collections.abc import Sequence
from concurrent.futures import Future

from embedps._calls.lookup import Fetched, Wanted, fetch
from embedps._transport.connection import Connection
from embedps.torch._inputs import Input


class Request:
    """`wanted` and `inputs` have an entry per feature."""

    def __init__(self, connection: Connection, wanted: Sequence[Wanted], inputs: Sequence[Input]) -> None:
        self._connection, self._wanted = connection, wanted
        self.devices = [each.device for each in inputs]
        self.scores = [each.scores for each in inputs]
        # Whether the lookup under way is a training one, and its result.
        self._ahead: tuple[bool, Future[Fetched]] | None = None

    def start(self, train: bool) -> None:
        self._wanted = [each._replace(input=each.input.detached()) for each in self._wanted]
        self._ahead = train, self._connection.in_background(self._fetch, train)

    def result(self, train: bool) -> Fetched:
        """What `start` fetched serves once, as its memory becomes the output, and only in its own mode."""
        ahead, self._ahead = self._ahead, None
        return ahead[1].result() if ahead is not None and ahead[0] == train else self._fetch(train)

    def _fetch(self, train: bool) -> Fetched:
        return fetch(self._connection, self._wanted, train, lambda fetched: fetched)


class Prefetched:
    """A lookup under way, from a module's `prefetch`. Call that module with it in place of the input."""

    def __init__(self, module: object, request: Request) -> None:
        self._module, self._request = module, request

    def __repr__(self) -> str:
        return f"Prefetched(for {self._module!r})"
