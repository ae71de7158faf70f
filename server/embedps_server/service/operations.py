"""Runs changes one at a time, each once, however often its client asks."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from embedps._errors import Error, InvalidArgument, NotFound, Unavailable
from embedps.v1.coordinator_pb2 import Attempt, Operation
from embedps_server.service.shard_group import ShardGroup
from embedps_server.service.transactions import Transactions, patience_of

_log = logging.getLogger("embedps")

# How long a request waits for its change before answering "not yet".
_WAIT_SECONDS = 0.25
_IDLE_SECONDS = 0.5
RECHECK_SECONDS = 5.0
MAX_WAITING = 1024


class Operations:
    def __init__(self, transactions: Transactions, shards: ShardGroup) -> None:
        self._transactions, self._shards = transactions, shards
        self._lock = threading.Lock()
        # By Attempt.id, oldest first. A finished one stays for a while, in case its answer is lost.
        self._known: dict[str, Future[Operation]] = {}
        self._queue: queue.SimpleQueue[tuple[Future[Operation], Callable[[Any], Operation], Any] | None] = (
            queue.SimpleQueue()
        )
        self._stopping = False
        self._worker = threading.Thread(target=self._work, name="embedps-changes", daemon=True)
        self._worker.start()

    def check(self, attempt: Attempt) -> None:
        if not 0 < len(attempt.id.encode()) <= 64 or not attempt.timeout >= 0:
            raise InvalidArgument("attempt: expected an id of 1 to 64 bytes and a timeout of 0 or more")
        cluster = self._transactions.catalog.latest.cluster
        if attempt.cluster != cluster:
            raise NotFound(
                f"expected cluster {cluster:016x}, got a call for {attempt.cluster:016x}; connect again"
            )

    def advance(self, change: Callable[[Any], Operation], request: Any) -> Operation:
        """Start the change if it is new, wait a little, and say how it stands."""
        self.check(request.attempt)
        future = self._future(change, request)
        answer = Operation(progress=self._shards.progress)
        if wait([future], _WAIT_SECONDS).done:
            if isinstance(future.exception(), Unavailable | OSError):
                # Asking again tries again.
                with self._lock:
                    self._known.pop(request.attempt.id, None)
            answer.MergeFrom(future.result())
            answer.done = True
        return answer

    def _future(self, change: Callable[[Any], Operation], request: Any) -> Future[Operation]:
        with self._lock:
            if request.attempt.id not in self._known:
                if self._queue.qsize() >= MAX_WAITING:
                    raise Unavailable(f"{MAX_WAITING} changes are waiting already")
                future = self._known[request.attempt.id] = Future()
                self._queue.put((future, change, request))
                if len(self._known) > 2 * MAX_WAITING:
                    del self._known[next(iter(self._known))]
            return self._known[request.attempt.id]

    def _work(self) -> None:
        doubted = time.monotonic()
        while not self._stopping:
            if time.monotonic() - doubted > RECHECK_SECONDS:
                doubted = time.monotonic()
                self._transactions.doubt()
            # When idle, and so after a restart: finish the last change, or abort one that was staged.
            if self._queue.empty():
                with contextlib.suppress(Error, OSError):
                    self._transactions.settle(_IDLE_SECONDS)
            with contextlib.suppress(queue.Empty):
                if job := self._queue.get(timeout=_IDLE_SECONDS):
                    self._run(*job)

    def _run(self, future: Future[Operation], change: Callable[[Any], Operation], request: Any) -> None:
        try:
            result = self._transactions.finished(request.attempt)
            if result is None:
                result = change(request)
            else:
                self._transactions.settle(patience_of(request.attempt))
            future.set_result(result)
        except Exception as error:
            _log.warning("%s failed: %s", change.__name__.replace("_", " "), error)
            future.set_exception(error)

    def stop(self) -> None:
        self._stopping = True
        self._queue.put(None)
        self._shards.interrupt()
        self._worker.join()
