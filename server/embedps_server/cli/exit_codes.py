"""What psctl exits with. docs/operations.md lists the same codes."""

from embedps._core import errors

FAILED = 1
USAGE = 2
UNAVAILABLE = 3
INTERRUPTED = 130

BY_ERROR: dict[type[Exception], int] = {
    errors.InvalidArgument: USAGE,
    errors.Unavailable: UNAVAILABLE,
    errors.StorageUnavailable: UNAVAILABLE,
    errors.OutcomeUnknown: UNAVAILABLE,
    errors.Unauthenticated: 4,
    errors.PermissionDenied: 4,
    errors.NotFound: 5,
    errors.AlreadyExists: 6,
    errors.CapacityExceeded: 7,
    errors.DataLoss: 8,
    errors.CursorExpired: 9,
}
