"""`ShardProcesses` on joined nodes: the head passes each call on to the node that has the shard."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from embedps._core.errors import Error, Unavailable
from embedps.v1.admin_pb2 import Log, ReadLogsRequest, RestartShardRequest, ShutdownRequest
from embedps.v1.nodes_pb2 import DismissRequest
from embedps.v1.nodes_pb2_grpc import HeadStub, NodeStub
from embedps_server.launch.named_actors import ANSWER_S
from embedps_server.launch.nodes.calls import call_once
from embedps_server.launch.nodes.head_service import HeadService
from embedps_server.launch.settings import ClusterSettings, shard_name
from embedps_server.launch.sites import waiting_for_its_node

T = TypeVar("T")


class JoinedShards:
    def __init__(self, head: HeadService, cluster: ClusterSettings, join_token: str) -> None:
        self._head, self._cluster, self._join_token = head, cluster, join_token

    def _nodes(self) -> dict[str, list[str]]:
        """By the address of each node's own service, the names of its replicas."""
        while (nodes := self._head.nodes()) is None:
            time.sleep(0.05)
        return {address: [*map(self._cluster.name_of, seats)] for address, seats in nodes.items()}

    def _call(self, address: str, method: str, request: Any, timeout: float | None) -> Any:
        return call_once(NodeStub, address, method, request, self._join_token, timeout)

    def _on_all(self, work: Callable[[str, list[str]], Sequence[T]]) -> list[T]:
        """What the nodes that answer return."""

        def guarded(node: tuple[str, list[str]]) -> Sequence[T]:
            try:
                return work(*node)
            except Error:
                return ()

        nodes = self._nodes()
        with ThreadPoolExecutor(len(nodes) or 1) as pool:
            return [item for items in pool.map(guarded, nodes.items()) for item in items]

    def read_logs(self, request: ReadLogsRequest) -> list[Log]:
        def read(address: str, names: list[str]) -> Sequence[Log]:
            own = [name for name in names if name in request.sources]
            part = ReadLogsRequest(sources=own, lines=request.lines, offsets=request.offsets)
            return self._call(address, "ReadLogs", part, ANSWER_S).logs if own else ()

        return self._on_all(read)

    def restart(self, request: RestartShardRequest, context: grpc.ServicerContext) -> int:
        name = shard_name(request.index, request.replica)
        for address, names in self._nodes().items():
            if name in names:
                # Without a deadline, gRPC says that centuries are left, and takes no such timeout.
                seconds = min(context.time_remaining(), 1e6)
                return int(self._call(address, "RestartShard", request, seconds).pid)
        raise Unavailable(waiting_for_its_node(name))

    def stop(self) -> list[str]:
        def stop_node(address: str, names: list[str]) -> Sequence[str]:
            # Snapshots take as long as they take, so first see that somebody is there.
            self._call(address, "ReadLogs", ReadLogsRequest(), ANSWER_S)
            killed = self._call(address, "Shutdown", ShutdownRequest(), None).killed_replicas
            return [name for name in names if name not in killed]

        return sorted(set(self._cluster.replica_names()) - set(self._on_all(stop_node)))

    def dismiss(self) -> None:
        def dismiss_one(address: str) -> None:
            with contextlib.suppress(Error):
                call_once(HeadStub, address, "Dismiss", DismissRequest(), self._join_token, ANSWER_S)

        others = self._head.other_coordinators()
        with ThreadPoolExecutor(len(others) or 1) as pool:
            pool.map(dismiss_one, others)
