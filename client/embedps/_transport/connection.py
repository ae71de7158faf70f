"""A client's way to its cluster: the coordinator, the shards, and the specs seen so far."""

import contextlib
import ipaddress
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from embedps._errors import Error, NotFound, Unavailable
from embedps._spec import TableSpec, spec_from_message
from embedps._transport.channel import call_metadata, open_channel
from embedps._transport.link import Link
from embedps._transport.retry import until
from embedps._transport.status import is_refusal
from embedps.v1 import coordinator_pb2, coordinator_pb2_grpc, table_pb2

T = TypeVar("T")
Item = TypeVar("Item")

# Threads start only when needed.
_MOST_THREADS = 256
_MOST_ASYNC_CALLS = 16
_RELOCATE_SECONDS = 1.0
_CLOSED = "this embedps client is closed"
# The process in which gRPC was started. Its threads and sockets do not survive a fork.
_grpc_process: int | None = None


@dataclass(frozen=True)
class Settings:
    address: str
    token: str | None = field(repr=False)
    ca_file: str | None
    timeout: float
    transport: str
    wire_dtype: str


@dataclass(frozen=True, eq=False)
class Known:
    """A table as this client last saw it. Compared by identity, which makes a quick cache key."""

    incarnation: int
    revision: int
    spec: TableSpec


class Connection:
    """Opens at its first use, so that a copy can be unpickled anywhere."""

    def __init__(self, settings: Settings, cluster: int | None = None) -> None:
        self.settings, self.cluster = settings, cluster
        self.epoch = 0
        self.tables: dict[int, Known] = {}
        self._metadata = call_metadata(settings.token)
        self._lock = threading.Lock()
        self._links: list[Link] = []
        self._channel: grpc.Channel | None = None
        self._closed = False
        self._relocated = 0.0
        self._shard_threads = ThreadPoolExecutor(_MOST_THREADS, "embedps-shard")
        self._async_threads = ThreadPoolExecutor(_MOST_ASYNC_CALLS, "embedps-async")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.cluster)

    def __deepcopy__(self, _memo: Any) -> "Connection":
        return self

    @property
    def links(self) -> list[Link]:
        global _grpc_process
        if _grpc_process != os.getpid():
            if _grpc_process is not None:
                raise Error(
                    "gRPC does not survive a fork, and this process was forked from one that uses it; "
                    "start it with the 'spawn' method, or use embedps in the parent only"
                )
            _grpc_process = os.getpid()
        if self._closed:
            raise Error(_CLOSED)
        if not self._links:
            with self._lock:
                self._links = self._links or self._open()
        return self._links

    def _open(self) -> list[Link]:
        settings = self.settings
        self._channel = self._channel or open_channel(settings.address, settings.ca_file)
        self._coordinator = coordinator_pb2_grpc.CoordinatorStub(self._channel)
        cluster = self._ask("GetCluster", coordinator_pb2.GetClusterRequest(), self.deadline())
        if self.cluster not in (None, cluster.id):
            raise NotFound(f"{settings.address} is now another cluster than the one this copy was made for")
        self.cluster, self.epoch = cluster.id, cluster.epoch
        share = settings.transport == "auto"
        addresses = self._addresses(cluster)
        return [Link(i, each, settings.ca_file, self._metadata, share) for i, each in enumerate(addresses)]

    def _addresses(self, cluster: coordinator_pb2.Cluster) -> list[str]:
        local = _is_loopback(self.settings.address)
        return [(local and shard.loopback_address) or shard.address for shard in cluster.shards]

    def relocate(self) -> None:
        """Follow shards that came back at other addresses. Called between failed attempts."""
        now = time.monotonic()
        if now - self._relocated > _RELOCATE_SECONDS:
            self._relocated = now
            with contextlib.suppress(grpc.RpcError):
                cluster = self._coordinator.GetCluster(
                    coordinator_pb2.GetClusterRequest(), 0.25, self._metadata
                )
                if cluster.id == self.cluster:
                    for link, address in zip(self._links, self._addresses(cluster), strict=True):
                        if link.address != address:
                            link.connect(address)

    def deadline(self) -> float:
        return time.monotonic() + self.settings.timeout

    def _where(self) -> str:
        return f"coordinator at {self.settings.address}"

    def ask(self, method: str, request: Any, deadline: float | None = None) -> Any:
        """A question for the coordinator."""
        deadline = deadline or self.deadline()
        _ = self.links
        try:
            return self._ask(method, request, deadline)
        except Unavailable as error:
            raise Unavailable(str(error), resume=lambda: self.ask(method, request)) from None

    def _ask(self, method: str, request: Any, deadline: float) -> Any:
        call = getattr(self._coordinator, method)
        return until(deadline, self._where, lambda timeout: call(request, timeout, self._metadata))

    def change(self, method: str, request: Any, finish: Callable[[coordinator_pb2.Operation], T]) -> T:
        """A change by the coordinator. The timeout counts the time without progress."""
        _ = self.links
        attempt = request.attempt
        # The coordinator gives up a little sooner, so that its error can name the shard at fault.
        attempt.id, attempt.timeout = attempt.id or uuid.uuid4().hex, 0.75 * self.settings.timeout
        attempt.cluster = self.cluster
        deadline, progress, failed = self.deadline(), None, False
        problem = f"{self._where()}: {method} made no progress for {self.settings.timeout:g} s"
        call = getattr(self._coordinator, method)

        def ask_once(timeout: float) -> Any:
            nonlocal problem, failed
            try:
                return call(request, timeout, self._metadata)
            except grpc.RpcError as failure:
                if failure.code() == Unavailable.status:
                    problem = f"{self._where()}: {failure.details()}"
                    failed |= progress is not None and is_refusal(failure)
                raise

        with contextlib.suppress(Unavailable):
            while not (operation := until(deadline, self._where, ask_once)).done:
                # Work that starts again after it failed is no progress.
                if operation.progress != progress and not failed:
                    deadline = deadline if progress is None else self.deadline()
                    progress = operation.progress
                if time.monotonic() > deadline:
                    break
            else:
                return finish(operation)
        silent = self._silent_shards()
        problem += "".join(
            f"; {cause}" for index, cause in silent.items() if f"shard {index} " not in problem
        )
        raise Unavailable(problem, tuple(silent), lambda: self.change(method, request, finish))

    def _silent_shards(self) -> dict[int, Error]:
        """The coordinator may not have said yet whom it is waiting for."""
        deadline = time.monotonic() + min(self.settings.timeout / 4, 1.0)
        answers = self.at_once(lambda link: until(deadline, link.where, link.status), self._links)
        return {index: answer for index, answer in enumerate(answers) if isinstance(answer, Error)}

    def learn(self, info: table_pb2.TableInfo) -> Known:
        known = self.tables.get(info.incarnation)
        if known is None or known.revision < info.revision:
            known = self.tables[info.incarnation] = Known(
                info.incarnation, info.revision, spec_from_message(info.spec)
            )
        return known

    def at_once(self, work: Callable[[Item], T], items: Sequence[Item]) -> list[T | Error]:
        """`work` on every item, each in a thread, the last in this one. Errors are returned."""

        def guarded(item: Item) -> T | Error:
            try:
                return work(item)
            except Error as error:
                # Its traceback would tie the call's buffers up in a reference cycle.
                return error.with_traceback(None)
            except ValueError:
                # What gRPC raises on a channel that another thread has closed.
                if self._closed:
                    raise Error(_CLOSED) from None
                raise

        futures = [_start(self._shard_threads, guarded, item) for item in items[:-1]]
        last = [guarded(item) for item in items[-1:]]
        return [*(future.result() for future in futures), *last]

    def in_background(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        _ = self.links
        return _start(self._async_threads, work, *arguments)

    def close(self) -> None:
        """Waits for async calls, which their caller may be counting on."""
        if _grpc_process == os.getpid() and not self._closed:
            self._async_threads.shutdown()
            self._closed = True
            self._shard_threads.shutdown()
            for link in self._links:
                link.close()
            if self._channel is not None:
                self._channel.close()
        self._closed = True


def _start(threads: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Executors take no work once the main thread has ended, so the caller then does it itself."""
    once = [work]
    try:
        return threads.submit(lambda: once.pop()(*arguments))
    except RuntimeError:
        future: Future[T] = Future()
    try:
        future.set_result(once.pop()(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
