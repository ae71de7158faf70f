"""A cluster's numbers of shards and of replicas."""

from collections.abc import Sequence

from embedps._core.errors import InvalidArgument
from embedps_server.lineup import describe_size

Size = tuple[int, int]


def are_among(sizes: Sequence[Size], shards: int, replicas: int) -> bool:
    """Each by itself, since a start may give one number and recall the other."""
    return any(size[0] == shards for size in sizes) and any(size[1] == replicas for size in sizes)


def check_has_had(sizes: Sequence[Size], present: Size, shards: int, replicas: int) -> None:
    """A file that starts a cluster need not be edited when that is scaled, but it cannot scale it."""
    if not are_among(sizes, shards, replicas):
        raise InvalidArgument(
            f"this cluster has been scaled to {describe_size(*present)}, and cannot start with "
            f"--shards {shards} --replicas {replicas}: start it as it is, and then use psctl scale"
        )
