"""The coordinator's actor, for shards on its own Ray and for shards on joined nodes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from embedps._core.errors import Error
from embedps_server.config import CoordinatorConfig, ShardAddress
from embedps_server.launch.actors import ActorState, Server, ServerActor
from embedps_server.launch.ray_node import STOP_FILE
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.machine.addresses import join_address

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer
    from embedps_server.launch.admin import ShardProcesses
    from embedps_server.launch.nodes.head_service import HeadService


class _CoordinatorActor(ServerActor):
    _coordinator: "CoordinatorServer | None" = None

    def _serve(self, addresses: Sequence[ShardAddress], shards: "ShardProcesses") -> "CoordinatorServer":
        from embedps_server.coordinator.server import CoordinatorServer
        from embedps_server.launch.admin import ADMIN_SERVICE, Admin

        cluster, node = self._cluster, self._node
        config = CoordinatorConfig(
            listener=self._listener(0),
            folder=Path(node.data_dir, self._name),
            shards=tuple(addresses),
            checkpoint_dir=cluster.checkpoint_dir,
            durability=cluster.durability,
            security=node.security(cluster),
            replicas=cluster.replicas,
            min_replicas=cluster.min_replicas,
            etcd=node.etcd(cluster),
            address=join_address(node.advertise, cluster.port),
        )
        admin = Admin(cluster, node.logs, shards, self._leave)
        self._coordinator = CoordinatorServer(config, [(ADMIN_SERVICE, admin)])
        return self._coordinator

    def _leave(self) -> None:
        self.stop()
        if self._scratch:
            (self._scratch / STOP_FILE).touch()
        else:
            ray.kill(ray.get_actor(COORDINATOR))

    def state(self) -> ActorState:
        state = super().state()
        return replace(state, problem=state.problem or self._refusal())

    def _refusal(self) -> Error | None:
        """Why it cannot take charge, though it listens."""
        problem = self._coordinator.problem if self._coordinator else None
        return problem if isinstance(problem, Error) else None

    def knows_who_is_in_charge(self) -> bool:
        """Without etcd, that is this one."""
        return bool(self._coordinator and self._coordinator.charge)

    def is_reported_in_step(self) -> bool:
        return bool(self._coordinator and self._coordinator.all_in_step())


class CoordinatorOfActors(_CoordinatorActor):
    """Its shards are actors on the same Ray."""

    def __init__(self, cluster: ClusterSettings, node: NodeSettings, shards: Sequence[ShardAddress]) -> None:
        self._addresses = shards
        super().__init__(COORDINATOR, cluster, node)

    def _create(self) -> Server:
        from embedps_server.launch.shard_actors import ShardActors

        log_folder = None if self._cluster.ray_address else self._node.logs
        return self._serve(self._addresses, ShardActors(log_folder, self._cluster.replica_names()))


class CoordinatorOfNodes(_CoordinatorActor):
    """Its shards are on nodes that join it. With the catalog in etcd, those run one too."""

    def __init__(self, cluster: ClusterSettings, node: NodeSettings, join_token: str, is_head: bool) -> None:
        self._join_token, self._is_head = join_token, is_head
        self._head: HeadService | None = None
        super().__init__(COORDINATOR, cluster, node)

    def _create(self) -> Server | None:
        from embedps_server.launch.nodes.head_service import HeadService
        from embedps_server.launch.nodes.joined_shards import JoinedShards
        from embedps_server.launch.nodes.shared_head import SharedHead

        cluster, node, token = self._cluster, self._node, self._join_token
        if self._head is None and cluster.catalog:
            self._head = SharedHead(cluster, node, token, self._leave, self._is_head)
        head = self._head = self._head or HeadService(cluster, node, token, self._leave)
        if not (addresses := head.addresses()):
            return None
        head.coordinator = server = self._serve(addresses, JoinedShards(head, cluster, token))
        return server

    def _refusal(self) -> Error | None:
        return super()._refusal() or (self._head.refusal() if self._head else None)

    def stop(self) -> None:
        if self._head:
            self._head.stop()
        super().stop()

    def knows_who_is_in_charge(self) -> bool:
        return bool(self._head and self._head.knows_who_is_in_charge())

    def is_reported_in_step(self) -> bool:
        return bool(self._head and self._head.is_reported_in_step())

    def obstacles(self) -> dict[int, str] | None:
        """See `Attendance.obstacles`. None until the coordinator serves, and the shards have places."""
        return self._head.obstacles() if self._head and self._server else None
