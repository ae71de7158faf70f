"""psctl rebalance."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from embedps_server.cli.commands.nodes import Wait, roles_of, watch
from embedps_server.cli.output import display, printer
from embedps_server.cli.output.problems import IN_STEP
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    from embedps.v1.admin_pb2 import NodeList


def promotions(hosts: Sequence[Sequence[str | None]], primaries: Sequence[int]) -> dict[int, int]:
    """By shard, another primary, such that the nodes lead as evenly as they can.

    `hosts` has, by shard and replica, the node of each one that may lead.
    """
    chosen = list(primaries)

    def shift_from(node: str | None, most: int, seen: set[str | None]) -> bool:
        """One primary away from it, along a chain of nodes that ends at one which leads fewer than `most`."""
        seen.add(node)
        own = [shard for shard, replica in enumerate(chosen) if hosts[shard][replica] == node]
        steps = [
            (leads[other], shard, replica)
            for shard in own
            for replica, other in enumerate(hosts[shard])
            if other
        ]
        for count, shard, replica in sorted(steps):
            other = hosts[shard][replica]
            if other not in seen and (count < most or shift_from(other, most, seen)):
                chosen[shard] = replica
                return True
        return False

    while True:
        leads = Counter(hosts[shard][replica] for shard, replica in enumerate(chosen))
        if not any(shift_from(node, count - 1, set()) for node, count in leads.most_common()):
            return {shard: replica for shard, replica in enumerate(chosen) if replica != primaries[shard]}


def _even_out_primaries(target: Target, listed: "NodeList") -> int:
    from embedps.v1.coordinator_pb2 import PromoteReplicaRequest
    from embedps_server.launch.posts import shard_name

    node_of = {replica: node.name for node in listed.nodes for replica in node.replicas}
    served = {index: roles for index, roles in enumerate(roles_of(target)) if "primary" in roles}
    hosts = [
        [
            node_of.get(shard_name(index, replica)) if role in IN_STEP else None
            for replica, role in enumerate(roles)
        ]
        for index, roles in served.items()
    ]
    chosen = promotions(hosts, [roles.index("primary") for roles in served.values()])
    for position, replica in chosen.items():
        index = list(served)[position]
        printer.note(f"handing shard {index} over to {hosts[position][replica]}")
        target.call("PromoteReplica", PromoteReplicaRequest(shard=index, replica=replica))
    return len(chosen)


@with_target
def rebalance(target: Target, wait: Wait = 3600) -> None:
    """Spread replicas and primaries evenly over the nodes."""
    from embedps.v1.admin_pb2 import RebalanceRequest

    # Each replica's node: as first seen, and as last seen.
    places: list[dict[str, str]] = []
    for listed in watch(target, "Rebalance", RebalanceRequest(), wait):
        places[1:] = [{replica: node.identity for node in listed.nodes for replica in node.replicas}]
        if listed.is_even:
            break
    moved = len(places[0].items() - places[-1].items())
    handed = _even_out_primaries(target, listed)
    printer.result(
        f"moved {display.counted(moved, 'replica')}, and handed {display.counted(handed, 'shard')} over"
    )
