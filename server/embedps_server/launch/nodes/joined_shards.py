"""`ShardProcesses` on joined nodes: the head passes each call on to the node that has the shard."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from embedps._core.errors import Error, Unavailable
from embedps.v1.admin_pb2 import Log, NodeList, ReadLogsRequest, ShutdownRequest
from embedps.v1.nodes_pb2 import DismissRequest, RestartReplicaRequest
from embedps.v1.nodes_pb2_grpc import HeadStub, NodeStub
from embedps_server.launch.named_actors import ANSWER_S
from embedps_server.launch.nodes import draining
from embedps_server.launch.nodes.calls import call_once
from embedps_server.launch.nodes.head_service import HeadService
from embedps_server.launch.nodes.membership import find_node
from embedps_server.launch.posts import plain_name
from embedps_server.launch.settings import ClusterSettings
from embedps_server.launch.site_map import EpochPlaces
from embedps_server.launch.sites import waiting_for_its_node

T = TypeVar("T")


class JoinedShards:
    def __init__(self, head: HeadService, cluster: ClusterSettings, join_token: str) -> None:
        self._head, self._cluster, self._join_token = head, cluster, join_token

    def present(self) -> EpochPlaces:
        self._head.catch_up()
        return self._head.site_map.present

    def _nodes(self) -> dict[str, list[str]]:
        """By the address of each node's own service, the names of its present replicas."""
        while (nodes := self._head.nodes()) is None:
            time.sleep(0.05)
        return nodes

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
            own = [name for name in map(plain_name, names) if name in request.sources]
            part = ReadLogsRequest(sources=own, lines=request.lines, offsets=request.offsets)
            return self._call(address, "ReadLogs", part, ANSWER_S).logs if own else ()

        return self._on_all(read)

    def restart(self, name: str, force: bool, context: grpc.ServicerContext) -> int:
        request = RestartReplicaRequest(name=name, force=force)
        for address, names in self._nodes().items():
            if name in names:
                # Without a deadline, gRPC says that centuries are left, and takes no such timeout.
                seconds = min(context.time_remaining(), 1e6)
                return int(self._call(address, "RestartShard", request, seconds).pid)
        raise Unavailable(waiting_for_its_node(plain_name(name)))

    def stop(self) -> list[str]:
        def stop_node(address: str, names: list[str]) -> Sequence[str]:
            # Snapshots take as long as they take, so first see that somebody is there.
            self._call(address, "ReadLogs", ReadLogsRequest(), ANSWER_S)
            killed = self._call(address, "Shutdown", ShutdownRequest(), None).killed_replicas
            return [name for name in names if name not in killed]

        return sorted(set(self.present().names()) - set(self._on_all(stop_node)))

    def dismiss(self) -> None:
        def dismiss_one(address: str) -> None:
            with contextlib.suppress(Error):
                call_once(HeadStub, address, "Dismiss", DismissRequest(), self._join_token, ANSWER_S)

        others = self._head.other_coordinators()
        with ThreadPoolExecutor(len(others) or 1) as pool:
            pool.map(dismiss_one, others)

    def list_nodes(self) -> NodeList:
        return self._head.manage()

    def drain(self, name: str, undo: bool) -> NodeList:
        can_move = self._cluster.durability != "none"
        self._head.hear_again()
        listed = self._head.manage(lambda planner: draining.drain(planner, name, undo, can_move))
        listed.drained = find_node(self._head.site_map, name).site.identity
        return listed

    def remove(self, name: str, accept_loss: bool) -> NodeList:
        self._head.hear_again()
        return self._head.manage(lambda planner: draining.remove(planner, name, accept_loss))

    def rebalance(self) -> NodeList:
        can_move = self._cluster.durability != "none"
        return self._head.manage(lambda planner: draining.rebalance(planner, can_move))
