"""What the coordinator's logic needs of the shards: `GrpcShards` in a server, function calls in a test."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol

from embedps._core.errors import Unavailable
from embedps.v1.control_pb2 import Work
from embedps.v1.coordinator_pb2 import Attempt
from embedps.v1.shard_pb2 import ShardStatus

Method = Literal["Stage", "Commit", "WriteCheckpoint"]


class PrimaryChanged(Unavailable):
    """A shard's former primary may go on writing the same files as the new one would."""


class Shards(Protocol):
    @property
    def progress(self) -> int:
        """Grows whenever a shard is seen to move checkpoint bytes."""

    def statuses(self) -> list[ShardStatus | None]:
        """By seat. None for a replica that does not answer."""

    def call(self, method: Method, request: Any, patience: float) -> Work:
        """The sum of every shard's answer, or one shard's error. The others may have done the work.

        It raises `Unavailable` once some have not answered, and none has advanced for `patience` seconds.
        A change goes on at a shard's new primary, and "WriteCheckpoint" raises `PrimaryChanged`.
        """


def total_of(works: Iterable[Work]) -> Work:
    total = Work()
    for work in works:
        total.rows += work.rows
        total.bytes += work.bytes
        total.dropped += work.dropped
        total.unfinished += work.unfinished
    return total


def patience_of(attempt: Attempt) -> float:
    return attempt.timeout or 60.0
