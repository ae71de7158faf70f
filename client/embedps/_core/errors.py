"""The errors that embedps raises, each with the gRPC status that carries it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpc import StatusCode


class _Status:
    """A `grpc.StatusCode`, looked up when it is read: `psctl --help` and the keeper do not load gRPC."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, error: object, kind: type | None = None) -> "StatusCode":
        from grpc import StatusCode

        return StatusCode[self._name]


class Error(Exception):
    """Base of every embedps error. `status` is its gRPC status code."""

    status = _Status("INTERNAL")


class InvalidArgument(Error, ValueError):
    """The call was refused and changed nothing."""

    status = _Status("INVALID_ARGUMENT")


class NotFound(Error):
    """No such table or checkpoint, or the handle's table was dropped."""

    status = _Status("NOT_FOUND")


class AlreadyExists(Error):
    """The name is taken by a checkpoint, or by a table with another spec."""

    status = _Status("ALREADY_EXISTS")


class CapacityExceeded(Error):
    """The call needs more rows or memory than a shard has."""

    status = _Status("RESOURCE_EXHAUSTED")


class Unavailable(Error):
    """The call was not confirmed before the timeout.

    `shards` lists those that did not confirm; the others have applied their share.
    """

    status = _Status("UNAVAILABLE")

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


class StorageUnavailable(Unavailable):
    """The place for checkpoints cannot be written or read. Not public: callers catch `Unavailable`.

    Asking again at once would only repeat the work, so clients raise it without waiting for their timeout.
    """


class Unauthenticated(Error):
    """The token is missing or wrong."""

    status = _Status("UNAUTHENTICATED")


class PermissionDenied(Error):
    """The client, or its token, may only read."""

    status = _Status("PERMISSION_DENIED")


class DataLoss(Error):
    """Stored data is missing or damaged. The message names the file."""

    status = _Status("DATA_LOSS")


class CursorExpired(Error):
    """The changes since this cursor are no longer known; take a full export."""

    status = _Status("OUT_OF_RANGE")


class OutcomeUnknown(Error):
    """A shard no longer remembers whether it applied this call, and did not apply it now."""

    status = _Status("ABORTED")


class SpecChanged(Error):
    """The request was built for an older spec of the table. The client handles this itself."""

    status = _Status("FAILED_PRECONDITION")
