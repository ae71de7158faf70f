"""Nodes as places for replicas, and how a single replica follows its folder."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from embedps._core.errors import InvalidArgument
from embedps_server.launch.posts import shard_name


@dataclass(frozen=True, order=True)
class Site:
    """A node, as a place for shards."""

    host: str
    # What the node is known by. On someone else's Ray, the resource that keeps an actor there.
    identity: str
    on_loopback: bool
    zone: str = ""


def waiting_for_its_node(name: str) -> str:
    return f"{name} is waiting for the node that has its folder"


# By node that is up, the shards whose folders it has.
Folders = Mapping[Site, Collection[int]]


def shards_that_stay(folders: Folders, before: Sequence[Site]) -> dict[int, Site]:
    """The shards whose former node is up, at whatever address, and still has their folder."""
    return {
        index: site
        for index, former in enumerate(before)
        for site in _successors(former, folders, before)
        if index in folders[site]
    }


def _successors(former: Site, folders: Folders, before: Sequence[Site]) -> list[Site]:
    """The same node, or else the unknown ones at its address: it may have lost its identity."""
    if same := [site for site in folders if site.identity == former.identity]:
        return same
    known = {site.identity for site in before}
    return [site for site in sorted(folders) if site.host == former.host and site.identity not in known]


def assign_sites(shards: int, folders: Folders, before: Sequence[Site] = ()) -> dict[int, Site]:
    """Where shards run once all nodes are up. One that is left out waits for its former node.

    A shard follows its folder. Without one it starts empty on its former node, and new shards go round
    the nodes by name.
    """
    placed = shards_that_stay(folders, before[:shards])
    for index in set(range(shards)) - set(placed):
        holders = sorted(site for site, held in folders.items() if index in held)
        if len(holders) > 1:
            hosts = " and ".join(site.host for site in holders)
            raise InvalidArgument(
                f"{hosts} each have a folder {shard_name(index)}; remove the one that is not wanted"
            )
        if holders:
            placed[index] = holders[0]
        elif index < len(before):
            for site in _successors(before[index], folders, before):
                # A new node that has folders is some other node's successor.
                if site.identity == before[index].identity or not folders[site]:
                    placed[index] = site
    load = Counter(placed.values())
    for index in range(len(before), shards):
        if index not in placed:
            placed[index] = min(sorted(folders), key=lambda site: load[site])
            load[placed[index]] += 1
    return placed
