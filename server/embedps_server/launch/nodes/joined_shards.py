"""`ShardProcesses` on joined nodes: the head passes each call on to the node that has the shard."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from embedps._core.errors import Error, Unavailable
from embedps._wire.channel import call_metadata, open_channel
from embedps._wire.grpc_errors import error_from
from embedps.v1.admin_pb2 import Log, ReadLogsRequest, RestartShardRequest, ShutdownRequest
from embedps.v1.nodes_pb2_grpc import NodeStub
from embedps_server.launch.named_actors import ANSWER_S
from embedps_server.launch.nodes.head_service import HeadService
from embedps_server.launch.settings import shard_name
from embedps_server.launch.sites import waiting_for_its_node

T = TypeVar("T")


class JoinedShards:
    def __init__(self, head: HeadService, shards: int, join_token: str) -> None:
        self._head, self._shards = head, shards
        self._metadata = call_metadata(join_token)

    def _nodes(self) -> dict[str, list[int]]:
        while (nodes := self._head.nodes()) is None:
            time.sleep(0.05)
        return nodes

    def _call(self, address: str, method: str, request: Any, timeout: float | None) -> Any:
        with open_channel(address) as channel:
            try:
                return getattr(NodeStub(channel), method)(request, timeout, self._metadata)
            except grpc.RpcError as failure:
                raise error_from(failure, f"the node at {address}") from None

    def _on_all(self, work: Callable[[str, list[int]], Sequence[T]]) -> list[T]:
        """What the nodes that answer return."""

        def guarded(node: tuple[str, list[int]]) -> Sequence[T]:
            try:
                return work(*node)
            except Error:
                return ()

        nodes = self._nodes()
        with ThreadPoolExecutor(len(nodes) or 1) as pool:
            return [item for items in pool.map(guarded, nodes.items()) for item in items]

    def read_logs(self, request: ReadLogsRequest) -> list[Log]:
        def read(address: str, shards: list[int]) -> Sequence[Log]:
            own = [name for name in map(shard_name, shards) if name in request.sources]
            part = ReadLogsRequest(sources=own, lines=request.lines, offsets=request.offsets)
            return self._call(address, "ReadLogs", part, ANSWER_S).logs if own else ()

        return self._on_all(read)

    def restart(self, request: RestartShardRequest, context: grpc.ServicerContext) -> int:
        for address, shards in self._nodes().items():
            if request.index in shards:
                # Without a deadline, gRPC says that centuries are left, and takes no such timeout.
                seconds = min(context.time_remaining(), 1e6)
                return int(self._call(address, "RestartShard", request, seconds).pid)
        raise Unavailable(waiting_for_its_node(shard_name(request.index)))

    def stop(self) -> list[int]:
        def stop_node(address: str, shards: list[int]) -> Sequence[int]:
            # Snapshots take as long as they take, so first see that somebody is there.
            self._call(address, "ReadLogs", ReadLogsRequest(), ANSWER_S)
            killed = self._call(address, "Shutdown", ShutdownRequest(), None).killed
            return [index for index in shards if index not in killed]

        return sorted(set(range(self._shards)) - set(self._on_all(stop_node)))
