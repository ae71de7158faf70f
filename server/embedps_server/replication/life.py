"""Rule 5: a replica is the same member only for as long as its log can have lost no record."""

from typing import NamedTuple

from embedps.v1 import replication_pb2

# In place of a boot: no acknowledged record depends on a page cache.
ON_DISK = 0


class StoredLife(NamedTuple):
    life: int
    # Whose page cache has the last records.
    boot: int
    # 0 until the replica has a state.
    cluster: int


class Member(NamedTuple):
    replica: int
    life: int

    @classmethod
    def from_message(cls, message: replication_pb2.Member) -> "Member":
        return cls(message.replica, message.life)

    def to_message(self) -> replication_pb2.Member:
        return replication_pb2.Member(replica=self.replica, life=self.life)


def in_step(group: replication_pb2.Group) -> frozenset[Member]:
    return frozenset(map(Member.from_message, group.in_step))


def is_arrival(group: replication_pb2.Group, replica: int) -> bool:
    """Whether it is there to take the place of one that moves."""
    return group.HasField("moving") and replica == group.replicas - 1


def started_as(group: replication_pb2.Group, replica: int) -> int:
    """The number by which its process knows itself."""
    return group.moving if is_arrival(group, replica) else replica


def life_goes_on(stored: StoredLife | None, has_state: bool, boot: int) -> bool:
    """For a process that has just recovered from its folder."""
    return has_state and stored is not None and stored.boot in (ON_DISK, boot)
