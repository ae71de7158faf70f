"""What psctl says is wrong with a cluster."""

from typing import TYPE_CHECKING

from embedps._core.errors import Unavailable

if TYPE_CHECKING:
    import embedps

IN_STEP = ("primary", "backup")


def problems(cluster: "embedps.ClusterStatus") -> list[str]:
    found = [cluster.coordinator.problem] if cluster.coordinator.problem else []
    for shard in cluster.shards:
        if not shard.healthy:
            # The error of a shard that did not answer names it already.
            found.append(shard.problem if shard.pid is None else f"shard {shard.index}: {shard.problem}")
    return found


def require_healthy(cluster: "embedps.ClusterStatus") -> None:
    if not cluster.healthy:
        raise Unavailable("\n".join(["the cluster is not healthy", *problems(cluster)]))


def state_of(shard: "embedps.ShardStatus") -> str:
    if shard.healthy or shard.pid is None:
        return "ok" if shard.healthy else "down"
    is_faulty = any(replica.role == "primary" and replica.problem for replica in shard.replicas)
    return "faulty" if is_faulty or all(replica.role in IN_STEP for replica in shard.replicas) else "degraded"
