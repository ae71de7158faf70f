"""The coordinator's actor, for shards on its own Ray and for shards on joined nodes."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from embedps._core.errors import DataLoss, Error
from embedps_server.config import CoordinatorConfig, ShardAddress
from embedps_server.launch.actors import ActorState, Server, ServerActor
from embedps_server.launch.ray_node import STOP_FILE
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.launch.site_map import SiteMap
from embedps_server.launch.site_map_file import recall_site_map
from embedps_server.machine.addresses import join_address

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer
    from embedps_server.launch.admin import ShardProcesses
    from embedps_server.launch.nodes.head_service import HeadService
    from embedps_server.launch.own_shards import FixedShards


class _CoordinatorActor(ServerActor):
    _coordinator: "CoordinatorServer | None" = None

    def _serve(self, site_map: SiteMap, shards: "ShardProcesses") -> "CoordinatorServer":
        from embedps_server.coordinator.server import CoordinatorServer
        from embedps_server.launch.admin import ADMIN_SERVICE, Admin

        cluster, node = self._cluster, self._node
        formation, addresses = (
            site_map.formation_for(cluster.replicas),
            site_map.present.addresses(cluster.port),
        )
        config = CoordinatorConfig(
            listener=self._listener(0),
            folder=Path(node.data_dir, self._name),
            shards=(*addresses, *[ShardAddress("")] * formation.seats)[: formation.seats],
            checkpoint_dir=cluster.checkpoint_dir,
            durability=cluster.durability,
            security=node.security(cluster),
            replicas=formation.replicas,
            min_replicas=cluster.min_replicas,
            etcd=node.etcd(cluster),
            address=join_address(node.advertise, cluster.port),
            epoch=formation.epoch,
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

    def site_map(self) -> SiteMap | None:
        """None until it has been compared with the catalog, or there is none to compare it with."""
        raise NotImplementedError


class CoordinatorOfActors(_CoordinatorActor):
    """Its shards are actors on the same Ray."""

    def __init__(self, cluster: ClusterSettings, node: NodeSettings, site_map: SiteMap) -> None:
        self._first_site_map = site_map
        self._is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        self._shards: FixedShards | None = None
        super().__init__(COORDINATOR, cluster, node)

    def _latest_site_map(self) -> SiteMap:
        """After a restart, the file's. On a full disk there may be none, and then nothing has changed."""
        with contextlib.suppress(DataLoss):
            if (stored := recall_site_map(self._node.data_dir)) and self._is_restart:
                return stored
        return self._first_site_map

    def _create(self) -> Server:
        from embedps_server.launch.own_shards import FixedShards, OwnShards
        from embedps_server.launch.shard_actors import ShardActors

        cluster, node = self._cluster, self._node
        if cluster.ray_address:
            shards, log_folder = FixedShards(self._first_site_map), None
        else:
            shards, log_folder = OwnShards(cluster, node, self._latest_site_map()), node.logs
        server = self._serve(shards.site_map, ShardActors(log_folder, shards))
        self._shards = shards
        shards.follow(server)
        return server

    def _refusal(self) -> Error | None:
        return super()._refusal() or (self._shards.refusal if self._shards else None)

    def _before_stopping(self) -> None:
        if self._shards:
            self._shards.stop()

    def site_map(self) -> SiteMap | None:
        return self._shards.site_map if self._shards and self._shards.has_compared else None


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
        if (site_map := head.first_site_map()) is None:
            return None
        self._formation = site_map.formation_for(cluster.replicas)
        head.coordinator = server = self._serve(site_map, JoinedShards(head, cluster, token))
        return server

    def _refusal(self) -> Error | None:
        return super()._refusal() or (self._head.refusal() if self._head else None)

    def _tend(self) -> None:
        """Without a catalog, a coordinator goes by the numbers that it started with, which may be old."""
        coordinator, head = self._coordinator, self._head
        if coordinator and head and coordinator.charge and not coordinator.cluster_id():
            with contextlib.suppress(DataLoss):
                site_map = head.first_site_map()
                if site_map and site_map.formation_for(self._cluster.replicas) != self._formation:
                    self._exit("there is no catalog, and the shards are not those that it started with")

    def _before_stopping(self) -> None:
        if self._head:
            self._head.stop()

    def knows_who_is_in_charge(self) -> bool:
        return bool(self._head and self._head.knows_who_is_in_charge())

    def is_reported_in_step(self) -> bool:
        return bool(self._head and self._head.is_reported_in_step())

    def site_map(self) -> SiteMap | None:
        return self._head.site_map if self._head else None

    def obstacles(self) -> dict[int, str] | None:
        """See `Attendance.obstacles`. None until the coordinator serves, and the shards have places."""
        return self._head.obstacles() if self._head and self._server else None
