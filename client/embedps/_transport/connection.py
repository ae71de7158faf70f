"""What all the handles of one client have in common. It opens at its first use, and closes once."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import grpc

from embedps._core.errors import DataLoss, Error, NotFound, PermissionDenied, StorageUnavailable, Unavailable
from embedps._core.locking import under_lock
from embedps._transport import forks, late_pushes, put_off
from embedps._transport.coordinator_link import CoordinatorLink
from embedps._transport.link import Link
from embedps._transport.retry import Deadline, until
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps._transport.table_versions import TableVersion, TableVersions
from embedps._transport.topology import GET_CLUSTER, Topology
from embedps.v1.coordinator_pb2 import Cluster, Operation

T = TypeVar("T")
Item = TypeVar("Item")

_CLOSED = "this embedps client is closed"
_SAVING = ("CreateCheckpoint", "CloneTables")
# Pickles of 0.1.0 look for `Known` and `Settings` here. See also `_core/old_names.py`.
Known = TableVersion


class Connection:
    """A copy can be unpickled anywhere, and gets a runtime of its own."""

    def __init__(
        self, settings: Settings, cluster: int | None = None, runtime: Runtime | None = None
    ) -> None:
        self.settings, self.cluster = settings, cluster
        self.tables = TableVersions()
        # By incarnation: the export whose chunks `update` is taking, and each one's number of rows.
        self.chunks_taken: dict[int, tuple[str, dict[int, int]]] = {}
        self._runtime = runtime or Runtime()
        self._opening = threading.RLock()
        self._coordinator: CoordinatorLink | None = None
        self._topology: Topology | None = None
        # Each that `open` has returned, for calls that were planned under it.
        self.topologies: dict[int, Topology] = {}
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.cluster)

    def __deepcopy__(self, _memo: Any) -> "Connection":
        return self

    def open(self) -> Topology:
        """The latest that is known. Raises if this process cannot make calls, or no longer."""
        forks.claim_grpc()
        if self._closed:
            raise Error(_CLOSED)
        if (topology := self._topology) is not None and topology.successor is None:
            return topology
        return under_lock(self._opening, self._advance)

    def _advance(self) -> Topology:
        topology = self._topology or self._discover()
        while topology.successor is not None:
            topology = topology.successor
        self.topologies[topology.epoch] = self._topology = topology
        return topology

    def _discover(self) -> Topology:
        settings = self.settings
        coordinator = self._coordinator = self._coordinator or CoordinatorLink(settings, self._runtime)
        cluster = coordinator.ask("GetCluster", GET_CLUSTER, self.deadline())
        if self.cluster not in (None, cluster.id):
            raise NotFound(f"{settings.address} is now another cluster than the one this copy was made for")
        self.cluster = cluster.id
        return Topology(cluster, coordinator, settings, self._runtime)

    def in_one_epoch(self, work: Callable[[Topology], T]) -> T:
        """For work that may be done twice: if it fails and the cluster has been scaled, it starts again."""
        while True:
            topology = self.open()
            try:
                return work(topology)
            except Error:
                if topology.successor is None:
                    raise

    def get_cluster(self, deadline: Deadline | None = None) -> Cluster:
        """As the coordinator has it now, and calls go there from now on."""
        cluster = self.ask("GetCluster", GET_CLUSTER, deadline)
        self.open().follow(cluster)
        return cluster

    @property
    def links(self) -> list[Link]:
        return self.open().links

    @property
    def is_closed(self) -> bool:
        return self._closed

    def before_change(self, what: str) -> None:
        if self.settings.read_only:
            raise PermissionDenied(
                f"{what}: this client was connected with read_only=True; nothing was changed"
            )
        put_off.finish()

    def explained(self, error: Error) -> Error:
        """A shard without tables cannot tell a loss of its rows from a client of another cluster or epoch."""
        if isinstance(error, DataLoss):
            with suppress(grpc.RpcError):
                topology = self.open()
                topology.follow(cluster := topology.coordinator.send("GetCluster", GET_CLUSTER, 1.0))
                if cluster.id != self.cluster:
                    return NotFound(f"{self.settings.address} is now another cluster; connect again")
        return error

    def deadline(self, seconds: float | None = None) -> Deadline:
        """By default, that of a call that starts now."""
        return Deadline(self._runtime.clock, seconds or self.settings.timeout)

    def ask(
        self,
        method: str,
        request: Any,
        deadline: Deadline | None = None,
        finish: Callable[[Any], Any] = lambda reply: reply,
    ) -> Any:
        """A question for the coordinator. `finish` makes the result from its reply, after a retry too."""
        deadline, coordinator = deadline or self.deadline(), self.open().coordinator
        try:
            reply = coordinator.ask(method, request, deadline)
        except Unavailable as error:
            raise Unavailable(str(error), resume=partial(self.ask, method, request, None, finish)) from None
        return finish(reply)

    def change(
        self,
        method: str,
        request: Any,
        finish: Callable[[Operation], T],
        on_progress: Callable[[Operation], None] | None = None,
    ) -> T:
        """A change by the coordinator. The timeout counts the time without progress."""
        topology = self.open()
        self.before_change(method)
        (late_pushes.confirm if method in _SAVING else late_pushes.wait)(self.cluster)
        try:
            done = topology.coordinator.change(method, request, topology.cluster, on_progress)
        except Unavailable as error:
            silent = {} if isinstance(error, StorageUnavailable) else self._silent_shards()
            causes = [str(cause) for index, cause in silent.items() if f"shard {index} " not in str(error)]
            resume = partial(self.change, method, request, finish, on_progress)
            raise Unavailable("; ".join([str(error), *causes]), tuple(silent), resume) from None
        return finish(done)

    def _silent_shards(self) -> dict[int, Error]:
        """The coordinator may not have said yet whom it is waiting for."""
        deadline = self.deadline(min(self.settings.timeout / 4, 1.0))
        while True:
            topology = self.open()
            answers = self.at_once(partial(_ping, deadline, topology), topology.links)
            if topology.successor is None:
                return {index: answer for index, answer in enumerate(answers) if isinstance(answer, Error)}

    def at_once(self, work: Callable[[Item], T], items: Sequence[Item]) -> list[T | Error]:
        """`work` on all the items at the same time. Errors are returned."""

        def guarded(item: Item) -> T | Error:
            try:
                return work(item)
            except Error as error:
                if topology is not None and isinstance(error, Unavailable):
                    topology.refresh_soon()
                # Its traceback would tie the call's buffers up in a reference cycle.
                return self.explained(error.with_traceback(None))
            except ValueError:
                # What gRPC raises on a channel that another thread has closed.
                if self._closed:
                    return Error(_CLOSED)
                raise

        topology, at_once = self._topology, self._runtime.threads.at_once
        return topology.watched(at_once, guarded, items) if topology else at_once(guarded, items)

    def random_id(self) -> int:
        return self._runtime.random.getrandbits(64)

    def uninterrupted(self, work: Callable[..., T], *arguments: Any) -> T:
        return self._runtime.threads.uninterrupted(work, *arguments)

    def in_background(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        self.open()
        return self._runtime.threads.in_background(work, *arguments)

    def close(self) -> None:
        """Waits for async calls, which their caller may be counting on."""
        if not forks.owns_grpc() or self._closed:
            self._closed = True
            return
        try:
            # An error is raised where the result is used.
            with suppress(Error):
                put_off.finish()
            late_pushes.end(self)
        finally:
            self._runtime.threads.close()
            self._closed = True
            for opened in (self._topology, self._coordinator):
                if opened is not None:
                    opened.close()


def _ping(deadline: Deadline, topology: Topology, link: Link) -> None:
    until(deadline, link.where, link.status, topology.relocate)
