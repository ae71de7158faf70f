"""gRPC statuses as embedps errors."""

from typing import Any

from grpc import StatusCode

from embedps._core.errors import Error, StorageUnavailable, Unavailable

# Marks a status as embedps's own refusal, as opposed to gRPC's.
ERROR_TRAILER = "embedps-error"
# Beside it, marks an UNAVAILABLE as `StorageUnavailable`.
STORAGE_TRAILER = ("embedps-storage", "1")

_BY_STATUS = {kind.status.value[0]: kind for kind in Error.__subclasses__()}
# From gRPC these mean a full queue, a lost connection or a server on its way down.
_PASSING = {
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.CANCELLED,
    StatusCode.INTERNAL,
    StatusCode.UNKNOWN,
}


def error_with_status(number: int, message: str) -> Error:
    return _BY_STATUS.get(number, Error)(message)


def trailers_of(error: Error) -> tuple[tuple[str, str], ...]:
    """What a server sends with the status of a refusal."""
    if isinstance(error, StorageUnavailable):
        return (ERROR_TRAILER, Unavailable.__name__), STORAGE_TRAILER
    return ((ERROR_TRAILER, type(error).__name__),)


def is_refusal(failure: Any) -> bool:
    """Whether a `grpc.RpcError` is embedps's own answer, which means that nothing was applied."""
    return any(key == ERROR_TRAILER for key, _ in failure.trailing_metadata() or ())


def error_from(failure: Any, where: str) -> Error:
    """The error for a `grpc.RpcError`, with `where` naming the process that was called."""
    code, message = failure.code(), f"{where}: {failure.details()}"
    if is_refusal(failure):
        if STORAGE_TRAILER in map(tuple, failure.trailing_metadata()):
            return StorageUnavailable(message)
        return error_with_status(code.value[0], message)
    if code == StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"{where}: no answer in time")
    if code == StatusCode.UNIMPLEMENTED:
        return Error(f"{message} (is this the address of an embedps coordinator, as new as this client?)")
    return Unavailable(message) if code in _PASSING else error_with_status(code.value[0], message)
