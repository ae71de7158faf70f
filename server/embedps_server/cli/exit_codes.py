"""What psctl exits with. docs/operations.md lists the same codes."""

FAILED = 1
USAGE = 2
UNAVAILABLE = 3
INTERRUPTED = 130

BY_ERROR = {
    "InvalidArgument": USAGE,
    "Unavailable": UNAVAILABLE,
    "OutcomeUnknown": UNAVAILABLE,
    "Unauthenticated": 4,
    "NotFound": 5,
    "AlreadyExists": 6,
    "CapacityExceeded": 7,
    "DataLoss": 8,
    "CursorExpired": 9,
}
