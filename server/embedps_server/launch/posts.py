"""A replica's process, and its name."""

import contextlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from embedps_server.config import FIRST_EPOCH

_NAME = re.compile(r"shard-(0|[1-9]\d{0,8})(?:-replica-([1-9]))?(?:-epoch-([2-9]|[1-9]\d{1,8}))?", re.ASCII)


def shard_name(index: int, replica: int = 0, epoch: int = FIRST_EPOCH) -> str:
    """The name of a replica's actor and folder. Its log and its metrics go by the one without the epoch."""
    name = f"shard-{index}-replica-{replica}" if replica else f"shard-{index}"
    return name if epoch == FIRST_EPOCH else f"{name}-epoch-{epoch}"


def seat_name(seat: int, shards: int, epoch: int = FIRST_EPOCH) -> str:
    return shard_name(seat % shards, seat // shards, epoch)


def parse_name(name: str) -> tuple[int, int, int] | None:
    """The arguments of `shard_name`."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2] or 0), int(match[3] or FIRST_EPOCH)) if match else None


def plain_name(name: str) -> str:
    return name.partition("-epoch-")[0]


@dataclass(frozen=True)
class Post:
    """A process that a node is to run. One that runs goes on for as long as its post is equal."""

    epoch: int
    shards: int
    seat: int
    # It listens on the coordinator's ports plus this.
    offset: int
    replicas: int = field(compare=False)
    # How many replicas divide the memory of its machine.
    neighbours: int = field(compare=False)
    # Whether a primary brings an old folder up to date.
    heals: bool = field(compare=False)
    # It is of the coming epoch, or the second process of a move.
    is_coming: bool = field(compare=False)

    @property
    def name(self) -> str:
        return seat_name(self.seat, self.shards, self.epoch)


def write_post(folder: Path, post: Post) -> None:
    """For the process to read, while it runs and whenever it restarts."""
    with contextlib.suppress(OSError):
        (folder / f"{post.name}.post").write_text(json.dumps(asdict(post)))


def read_post(folder: Path, name: str) -> Post | None:
    try:
        return Post(**json.loads((folder / f"{name}.post").read_text()))
    except (OSError, ValueError):
        return None
