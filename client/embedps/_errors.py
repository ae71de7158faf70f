"""The errors that embedps raises, each with the gRPC status that carries it."""

from collections.abc import Callable
from typing import Any, ClassVar

from grpc import StatusCode


class Error(Exception):
    """Base of every embedps error. `status` is its gRPC status code."""

    status: ClassVar[StatusCode] = StatusCode.INTERNAL


class InvalidArgument(Error, ValueError):
    """The call was refused and changed nothing."""

    status = StatusCode.INVALID_ARGUMENT


class NotFound(Error):
    """No such table or checkpoint, or the handle's table was dropped."""

    status = StatusCode.NOT_FOUND


class AlreadyExists(Error):
    """The name is taken by a checkpoint, or by a table with another spec."""

    status = StatusCode.ALREADY_EXISTS


class CapacityExceeded(Error):
    """The call needs more rows or memory than a shard has."""

    status = StatusCode.RESOURCE_EXHAUSTED


class Unavailable(Error):
    """The call was not confirmed before the timeout.

    `shards` lists those that did not confirm; the others have applied their part.
    """

    status = StatusCode.UNAVAILABLE

    def __init__(
        self, message: str, shards: tuple[int, ...] = (), resume: Callable[[], Any] | None = None
    ) -> None:
        super().__init__(message)
        self.shards = shards
        self._resume = resume

    def retry(self) -> Any:
        """Finish the same call, applying nothing twice, and return what it would have returned."""
        if self._resume is None:
            raise Error("this call cannot be resumed from here; make it again") from self
        return self._resume()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.shards)


class Unauthenticated(Error):
    """The token is missing or wrong."""

    status = StatusCode.UNAUTHENTICATED


class DataLoss(Error):
    """Stored data is missing or damaged. The message names the file."""

    status = StatusCode.DATA_LOSS


class CursorExpired(Error):
    """The changes since this cursor are no longer known; take a full export."""

    status = StatusCode.OUT_OF_RANGE


class OutcomeUnknown(Error):
    """A shard no longer remembers whether it applied this call, and did not apply it now."""

    status = StatusCode.ABORTED


class SpecChanged(Error):
    """The request was built for an older spec of the table. The client handles this itself."""

    status = StatusCode.FAILED_PRECONDITION
