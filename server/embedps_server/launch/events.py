"""What a node's processes tell their parents on stdout, one JSON object a line.

{"progress": text} and {"warning": text} come any number of times,
then {"ready": text} or {"error": text, "kind": the name of its class}.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from embedps._core.errors import Error

log = logging.getLogger("embedps")

_ERRORS_BY_NAME = {kind.__name__: kind for kind in Error.__subclasses__()}


def tell(descriptor: int, **event: object) -> None:
    # The caller stops reading once the node is up.
    with contextlib.suppress(BrokenPipeError):
        os.write(descriptor, json.dumps(event).encode() + b"\n")


def tell_failure(descriptor: int, error: Exception) -> None:
    """`read` raises it again: an embedps error as its own class, and any other as `Error`."""
    kind = type(error) if isinstance(error, Error) else Error
    tell(descriptor, error=str(error), kind=kind.__name__)


class Announcer:
    """Says each thing in the node's log, and to whoever started the node."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def progress(self, text: str, listening: bool = False) -> None:
        log.info("%s", text)
        tell(self._descriptor, progress=text, listening=listening)

    def warn(self, text: str) -> None:
        log.warning("%s", text)
        tell(self._descriptor, warning=text)

    def ready(self, text: str) -> None:
        log.info("%s", text)
        tell(self._descriptor, ready=text)

    def failure(self, error: Exception) -> None:
        log.error("%s", error, exc_info=None if isinstance(error, Error) else error)
        tell_failure(self._descriptor, error)


def read(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    for event in map(json.loads, lines):
        if "error" in event:
            raise _ERRORS_BY_NAME.get(event["kind"], Error)(event["error"])
        yield event
