"""Nodes as places for replicas, the file that lists them, and how a single replica follows its folder."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from embedps._core.errors import DataLoss, InvalidArgument
from embedps._core.files import drafted
from embedps_server.config import ShardAddress
from embedps_server.launch.settings import ClusterSettings, shard_name
from embedps_server.machine.addresses import LOOPBACK, join_address

_FILE = "placement.json"


@dataclass(frozen=True, order=True)
class Site:
    """A node, as a place for shards."""

    host: str
    # What the node is known by. On someone else's Ray, the resource that keeps an actor there.
    identity: str
    on_loopback: bool
    zone: str = ""


def shard_addresses(sites: Sequence[Site], cluster: ClusterSettings) -> tuple[ShardAddress, ...]:
    """By seat. Those beyond `sites` have no place yet."""
    placed = tuple(
        ShardAddress(join_address(site.host, port), join_address(LOOPBACK, port) if site.on_loopback else "")
        for port, site in enumerate(sites, cluster.port + 1)
    )
    return placed + (ShardAddress(""),) * (cluster.seats - len(placed))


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


def sites_to_json(sites: Sequence[Site], shards: int) -> str:
    entries = [
        {"host": site.host, "pin": site.identity, "on_loopback": site.on_loopback}
        | ({"replica": seat // shards} if seat >= shards else {})
        | ({"zone": site.zone} if site.zone else {})
        for seat, site in enumerate(sites)
    ]
    return json.dumps(entries, indent=2)


def sites_from_json(text: str | bytes) -> tuple[list[Site], int]:
    """The sites by seat, and the number of shards."""
    entries = json.loads(text)
    sites = [Site(each["host"], each["pin"], each["on_loopback"], each.get("zone", "")) for each in entries]
    return sites, sum("replica" not in each for each in entries)


def recall_placement(data_dir: str | Path) -> tuple[list[Site], int]:
    """As `sites_from_json`. Empty and 0 for a new data folder."""
    file = Path(data_dir, _FILE)
    try:
        return sites_from_json(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return [], 0
    except (ValueError, TypeError, KeyError):
        advice = "remove it, and start with every node present to have it written again"
        raise DataLoss(f"{file} is damaged; {advice}") from None


def recall_sites(data_dir: str | Path) -> list[Site]:
    return recall_placement(data_dir)[0]


def recall_counts(data_dir: str | Path) -> tuple[int, int]:
    """The numbers of shards and of replicas. 0 and 1 for a new data folder."""
    sites, shards = recall_placement(data_dir)
    return shards, len(sites) // shards if shards else 1


def remember_sites(data_dir: str, sites: Sequence[Site], shards: int) -> None:
    """An `OSError` names the file, and leaves it as it was."""
    with contextlib.suppress(DataLoss):
        if recall_placement(data_dir) == (list(sites), shards):
            return
    with drafted(Path(data_dir, _FILE)) as draft:
        draft.write_text(sites_to_json(sites, shards))
