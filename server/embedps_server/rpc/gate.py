"""Which calls a server lets in, and on which threads they run."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health

from embedps._core.errors import Error, Unauthenticated
from embedps._wire.grpc_errors import trailers_of
from embedps_server.config import Security
from embedps_server.rpc.access import READ_PATHS, Access, access_of, denied

_HEALTH_PREFIX = f"/{health.SERVICE_NAME}/"
# What `status()` asks. None of them waits for a table or a change.
STATUS_METHODS = {
    "embedps.v1.Shard.GetStatus",
    "embedps.v1.Coordinator.GetCluster",
    "embedps.v1.Coordinator.ListTables",
}
# Its silence is taken for death, so not even a status may hold it up.
_POLL_METHOD = "embedps.v1.Replica.Poll"
_STATUS_PATHS = {"/" + "/".join(name.rsplit(".", 1)) for name in (*STATUS_METHODS, _POLL_METHOD)}
_SIDE_THREADS = 4


class _CountingPool(ThreadPoolExecutor):
    def __init__(self, threads: int) -> None:
        super().__init__(threads, "embedps-rpc")
        self.in_flight: set[Future[Any]] = set()

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future = super().submit(work, *arguments, **named)
        self.in_flight.add(future)
        future.add_done_callback(self.in_flight.discard)
        return future


def _on_pool(pool: ThreadPoolExecutor, behavior: Callable[..., Any]) -> Callable[..., Any]:
    # A bound method takes no attribute, and gRPC reads others from it too.
    wrapper: Any = functools.wraps(behavior)(functools.partial(behavior))
    wrapper.experimental_thread_pool = pool
    return wrapper


def _refuse_token(_requests: Any, context: Any) -> None:
    _refuse(context, Unauthenticated("the token is missing or wrong; pass token= or set EMBEDPS_TOKEN"))


def _refuse_change(_requests: Any, context: Any) -> None:
    _refuse(context, denied())


def _refuse(context: Any, error: Error) -> None:
    context.set_trailing_metadata(trailers_of(error))
    context.abort(error.status, str(error))


def _turn_away(_requests: Any, context: Any) -> None:
    # Without a trailer, as from gRPC's own limit: with one, clients would raise CapacityExceeded.
    context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls are in flight")


class Gate(grpc.ServerInterceptor):
    """Runs before a request is read. Status and health answer however many other calls wait."""

    def __init__(self, security: Security, threads: int, max_in_flight: int) -> None:
        self._security = security
        self._max_in_flight = max_in_flight
        self.pool = _CountingPool(threads)
        self._status_pool = ThreadPoolExecutor(_SIDE_THREADS, "embedps-status")
        self._poll_pool = ThreadPoolExecutor(_SIDE_THREADS, "embedps-poll")
        # For what needs no token. It is apart, so that such calls cannot hold up the status.
        self._open_pool = ThreadPoolExecutor(_SIDE_THREADS, "embedps-health")
        self._wrong_token: Any = grpc.stream_stream_rpc_method_handler(self.at_once(_refuse_token))
        self._denied: Any = grpc.stream_stream_rpc_method_handler(self.at_once(_refuse_change))
        self._busy: Any = grpc.stream_stream_rpc_method_handler(self.at_once(_turn_away))

    def at_once(self, behavior: Callable[..., Any]) -> Callable[..., Any]:
        """For a behavior that never waits."""
        return _on_pool(self._open_pool, behavior)

    def route(self, method: str, behavior: Callable[..., Any]) -> Callable[..., Any]:
        if method == _POLL_METHOD:
            return _on_pool(self._poll_pool, behavior)
        return _on_pool(self._status_pool, behavior) if method in STATUS_METHODS else behavior

    def intercept_service(self, continuation: Callable[..., Any], details: Any) -> Any:
        if details.method.startswith(_HEALTH_PREFIX):
            return continuation(details)
        access = access_of(details.invocation_metadata, self._security)
        if access == Access.NONE:
            return self._wrong_token
        if access == Access.READ and details.method not in READ_PATHS:
            return self._denied
        if len(self.pool.in_flight) >= self._max_in_flight and details.method not in _STATUS_PATHS:
            return self._busy
        return continuation(details)
