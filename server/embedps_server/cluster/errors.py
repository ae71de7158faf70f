"""An embedps error for processes that have not imported embedps, which loads every kernel."""


class ClusterError(Exception):
    """`kind` names the embedps error class that it stands for."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> ClusterError:
    return ClusterError("InvalidArgument", message)


def error_kind(error: BaseException) -> str | None:
    """The name of the embedps error that this is or stands for; None for any other exception."""
    if isinstance(error, ClusterError):
        return error.kind
    for cls in type(error).__mro__:
        if cls.__module__ in ("embedps", "embedps._errors"):
            return cls.__name__
    return None
