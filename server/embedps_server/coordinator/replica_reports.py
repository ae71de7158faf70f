"""What the coordinator tells clients and Prometheus of the replicas."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import Metric

from embedps.v1.coordinator_pb2 import Cluster
from embedps_server.coordinator.watchers import View
from embedps_server.rpc.metrics import labelled

IN_STEP = ("primary", "backup")
_ROLES = (*IN_STEP, "catching up", "down")


def describe_shard(view: View, min_replicas: int) -> Cluster.Shard:
    shard, group, addresses, sightings, _ = view
    safe, serving, primary = view.eligible, view.is_served, group.primary.replica
    members = {member.replica for member in group.in_step}
    ends = [each.reply.end if each.reply is not None and each.reply.cluster else 0 for each in sightings]
    report = Cluster.Shard(**vars(addresses[primary]), term=group.term)
    for replica, (address, sighting) in enumerate(zip(addresses, sightings, strict=True)):
        entry = report.replicas.add(**vars(address), role="down", problem=sighting.problem)
        if (reply := sighting.reply) is not None:
            entry.node, entry.folder = reply.node, reply.folder
        if (answer := sighting.answer) is not None:
            is_in_step = replica in safe and replica in members
            entry.role = (
                "primary" if serving and replica == primary else "backup" if is_in_step else "catching up"
            )
            entry.pid, entry.problem = answer.pid, answer.write_error
        if entry.role not in IN_STEP:
            entry.lag = max(ends) - ends[replica]
    if view.is_stranded:
        report.problem = (
            f"no replica that is in step answers: bring one back, or run psctl shard promote {shard}"
        )
    elif report.replicas[primary].role != "primary":
        report.problem = "it has no primary yet"
    elif len(members) < min_replicas:
        report.problem = f"changes wait until {min_replicas} replicas are in step"
    return report


def replica_metrics(shards: Sequence[Cluster.Shard], failovers: Mapping[int, int]) -> Iterator[Metric]:
    replicas = [
        ([str(index), str(number)], replica)
        for index, shard in enumerate(shards)
        for number, replica in enumerate(shard.replicas)
    ]
    in_step = [sum(each.role in IN_STEP for each in shard.replicas) for shard in shards]
    yield labelled(
        "replicas_in_step",
        "Replicas that answer, and have every acknowledged change.",
        ["shard"],
        [([str(index)], count) for index, count in enumerate(in_step)],
    )
    yield labelled(
        "replica_role",
        "1 for the role that the replica has.",
        ["shard", "replica", "role"],
        [([*labels, role], replica.role == role) for labels, replica in replicas for role in _ROLES],
    )
    yield labelled(
        "replica_lag_records",
        "How far a replica that is out of step is behind.",
        ["shard", "replica"],
        [(labels, replica.lag) for labels, replica in replicas],
    )
    yield labelled(
        "failovers",
        "New primaries that this coordinator has named.",
        ["shard"],
        [([str(index)], failovers[index]) for index in range(len(shards))],
        counts=True,
    )
