"""Which node runs which shard: the one that has its folder."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .errors import ClusterError, invalid
from .settings import shard_name

_FILE = "placement.json"


@dataclass(frozen=True, order=True)
class Site:
    """A node, as far as placement cares."""

    host: str
    # The Ray resource that keeps an actor there.
    pin: str
    on_loopback: bool


def shard_folders(data_dir: str) -> list[int]:
    names = (re.fullmatch(r"shard-(\d+)", folder.name) for folder in Path(data_dir).glob("shard-*"))
    return sorted(int(name[1]) for name in names if name)


def place(shards: int, folders: Mapping[Site, Sequence[int]], before: Sequence[Site] = ()) -> list[Site]:
    """Each shard's site, given the shard folders on the nodes that are up and the last placement.

    A shard whose folder is nowhere waits for its former node. New shards go round the nodes by name.
    """
    placed: dict[int, Site] = {}
    for index in range(shards):
        holders = sorted(site for site, held in folders.items() if index in held)
        former = before[index] if index < len(before) else None
        # The same node may have come back with other settings.
        former = next((site for site in folders if former and site.pin == former.pin), former)
        if former and (former in holders or not holders):
            placed[index] = former
        elif len(holders) == 1:
            placed[index] = holders[0]
        elif holders:
            hosts = " and ".join(site.host for site in holders)
            raise invalid(
                f"{hosts} each have a folder {shard_name(index)}; remove the one that is not wanted"
            )
    load = Counter(placed.values())
    for index in range(shards):
        if index not in placed:
            placed[index] = min(sorted(folders), key=lambda site: load[site])
            load[placed[index]] += 1
    return [placed[index] for index in range(shards)]


def recall(data_dir: str | Path) -> list[Site]:
    file = Path(data_dir, _FILE)
    try:
        return [Site(**site) for site in json.loads(file.read_bytes())]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, TypeError):
        advice = "remove it, and start with every node present to have it written again"
        raise ClusterError("DataLoss", f"{file} is damaged; {advice}") from None


def remember(data_dir: str, sites: Sequence[Site]) -> None:
    draft = Path(data_dir, f"{_FILE}.new")
    with draft.open("w") as file:
        json.dump([asdict(site) for site in sites], file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(draft.with_name(_FILE))
