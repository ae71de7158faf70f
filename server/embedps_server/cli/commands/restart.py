"""psctl restart."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from embedps._core.errors import InvalidArgument, Unavailable
from embedps_server.cli.options import RestartWait
from embedps_server.cli.output import display, printer
from embedps_server.cli.output.problems import IN_STEP, require_healthy
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    from embedps.v1.coordinator_pb2 import Cluster

T = TypeVar("T")

_POLL_SECONDS = 0.1


def _roles(cluster: "Cluster", shard: int) -> list[str]:
    return [replica.role for replica in cluster.shards[shard].replicas]


def _is_moving(cluster: "Cluster") -> bool:
    return any(len(shard.replicas) > cluster.replicas for shard in cluster.shards)


class _Rollout:
    """No step begins until the shard could do without the process, so it may be broken off anywhere."""

    def __init__(self, target: Target, cluster: "Cluster", wait: float) -> None:
        self._target, self._at_first, self._wait = target, cluster, wait
        # Each by itself: the address that was given may lead to any of them.
        self._coordinators = [replace(target, address=each) for each in cluster.coordinators] or [target]
        self.restarted = 0

    def _until(self, what: str, attempt: Callable[[], T | None]) -> T:
        deadline, cause = time.monotonic() + self._wait, ""
        while time.monotonic() < deadline:
            try:
                if (result := attempt()) is not None:
                    return result
                cause = ""
            except Unavailable as error:
                cause = f" ({error})"
            time.sleep(_POLL_SECONDS)
        raise Unavailable(f"waited {self._wait:g} s in vain for {what}{cause}; see psctl status")

    def _await(self, what: str, holds: Callable[["Cluster"], bool]) -> "Cluster":
        def size(cluster: "Cluster") -> tuple[int, int, int]:
            return cluster.id, cluster.epoch, cluster.replicas

        def is_scaled(cluster: "Cluster") -> bool:
            return cluster.HasField("scaling") or _is_moving(cluster) or size(cluster) != size(self._at_first)

        def look() -> "Cluster | None":
            cluster = self._target.get_cluster()
            return cluster if is_scaled(cluster) or holds(cluster) else None

        if is_scaled(cluster := self._until(what, look)):
            raise Unavailable("a scaling or a move has begun; run psctl restart again once it is over")
        return cluster

    def _settled(self, shard: int, also: Callable[["Cluster"], bool] = lambda _cluster: True) -> list[str]:
        """The roles, once the shard has all its replicas in step, and could fail over."""

        def holds(cluster: "Cluster") -> bool:
            is_fine = not (cluster.catalog_problem or cluster.shards[shard].problem)
            return is_fine and set(_roles(cluster, shard)) <= set(IN_STEP) and also(cluster)

        return _roles(self._await(f"every replica of shard {shard} to be in step", holds), shard)

    def _hand_over(self, shard: int, replica: int) -> None:
        from embedps.v1.coordinator_pb2 import PromoteReplicaRequest

        request = PromoteReplicaRequest(shard=shard, replica=replica)
        what = f"replica {replica} of shard {shard} to take over"
        term = self._until(what, lambda: self._target.call("PromoteReplica", request)).term
        self._settled(shard, lambda cluster: cluster.shards[shard].term >= term)

    def _restart(self, shard: int, replica: int) -> int:
        from embedps.v1.admin_pb2 import RestartShardRequest

        request = RestartShardRequest(index=shard, replica=replica)
        pid: int = self._target.call("RestartShard", request, self._wait).pid
        self.restarted += 1
        return pid

    def _restart_replica(self, shard: int, replica: int) -> None:
        while (roles := self._settled(shard))[replica] == "primary":
            self._hand_over(shard, roles.index("backup"))
        pid = self._restart(shard, replica)
        self._settled(shard, lambda cluster: cluster.shards[shard].replicas[replica].pid == pid)
        printer.result(f"replica {replica} of shard {shard} is in step again, as process {pid}")

    def restart_shard(self, shard: int) -> None:
        if len(roles := self._settled(shard)) < 2:
            printer.result(f"shard {shard} serves again, as process {self._restart(shard, 0)}")
            # One that could not recover answers too, and the next may fare no better.
            self._until(f"shard {shard} to be healthy", lambda: self._is_healthy(shard) or None)
            return
        primary = roles.index("primary")
        for replica in sorted(range(len(roles)), key=lambda each: each == primary):
            self._restart_replica(shard, replica)
        self._hand_over(shard, primary)

    def _is_healthy(self, shard: int) -> bool:
        with self._target.connect(transport="grpc") as client:
            return client.status().shards[shard].healthy

    def _ask_coordinator(self, coordinator: Target, pid_to_end: int = 0) -> int:
        from embedps.v1.admin_pb2 import RestartCoordinatorRequest

        pid: int = coordinator.call("RestartCoordinator", RestartCoordinatorRequest(pid=pid_to_end)).pid
        return pid

    def check_coordinators_answer(self) -> None:
        for coordinator in self._coordinators:
            try:
                self._ask_coordinator(coordinator)
            except Unavailable as error:
                raise Unavailable(f"{error}. Run psctl restart where every node can be reached") from None

    def restart_coordinators(self) -> None:
        """The standbys first, so that the charge changes hands once."""
        for coordinator in reversed(self._coordinators):
            self._restart_coordinator(coordinator)

    def _restart_coordinator(self, coordinator: Target) -> None:
        what = f"the coordinator at {coordinator.address}"
        self._await("the cluster to be healthy", self._is_whole)
        old = self._until(what, lambda: self._ask_coordinator(coordinator))
        self._until(what, lambda: self._ask_coordinator(coordinator, old))
        pid = self._until(what, lambda: new if (new := self._ask_coordinator(coordinator)) != old else None)
        self.restarted += 1
        self._await("the cluster to be healthy", self._is_whole)
        printer.result(f"{what} serves again, as process {pid}")

    def _is_whole(self, cluster: "Cluster") -> bool:
        roles = {replica.role for shard in cluster.shards for replica in shard.replicas}
        has_problem = cluster.catalog_problem or any(shard.problem for shard in cluster.shards)
        has_standbys = set(cluster.coordinators) >= set(self._at_first.coordinators)
        return not has_problem and has_standbys and roles <= set(IN_STEP)


def _check_may_begin(target: Target) -> "Cluster":
    with target.connect(transport="grpc") as client:
        cluster = target.get_cluster()
        if cluster.durability == "none":
            raise InvalidArgument(
                'durability is "none": a restart would lose all rows; nothing was restarted'
            )
        if cluster.HasField("scaling"):
            raise Unavailable("the cluster is being scaled; nothing was restarted")
        if _is_moving(cluster):
            raise Unavailable("a replica is moving to another node; nothing was restarted")
        try:
            require_healthy(client.status())
        except Unavailable as error:
            raise Unavailable(
                f"{error}\nnothing was restarted; psctl shard restart restarts one process"
            ) from None
    return cluster


@with_target
def restart(target: Target, wait: RestartWait = 600) -> None:
    """Restart every shard and coordinator in turn. A backup takes over from each primary first."""
    cluster = _check_may_begin(target)
    rollout = _Rollout(target, cluster, wait)
    rollout.check_coordinators_answer()
    if (replicas := len(cluster.shards[0].replicas)) < 2:
        printer.note("each shard has a single replica, so its calls pause while it restarts and recovers")
    elif cluster.min_replicas >= replicas:
        printer.note(f"with --min-replicas {replicas}, changes to a shard pause while a replica restarts")
    try:
        for shard in range(len(cluster.shards)):
            rollout.restart_shard(shard)
        rollout.restart_coordinators()
    except BaseException:
        done = display.counted(rollout.restarted, "restart")
        printer.note(f"stopped after {done}; one that has begun finishes by itself")
        raise
    printer.result(f"restarted all {rollout.restarted:,} processes")
