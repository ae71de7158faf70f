"""Comparing the replicas of each shard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from embedps._calls.failures import repeatable
from embedps._core.errors import DataLoss, Unavailable
from embedps._transport.connection import Connection
from embedps.v1.control_pb2 import DigestReply, DigestRequest

_PAUSE_SECONDS = 0.05
# A replica that has no word of a digest for this long may have got a later snapshot instead.
_STRAGGLER_SECONDS = 5.0


@dataclass(frozen=True)
class ShardDigest:
    """What all the `replicas` of a shard held after the record at `position` in its log."""

    index: int
    position: int
    digest: str
    replicas: int


def verify(connection: Connection) -> list[ShardDigest]:
    connection.before_change("verify")
    return repeatable(partial(_digests_of_one_epoch, connection))


def _digests_of_one_epoch(connection: Connection) -> list[ShardDigest]:
    """The answers do not say of which epoch they are."""
    after = connection.get_cluster().epoch
    while True:
        before, digests = after, _digests(connection)
        if (after := connection.get_cluster().epoch) == before:
            return digests


def _digests(connection: Connection) -> list[ShardDigest]:
    found: dict[int, ShardDigest] = {}
    clock = connection.deadline().clock
    # The time without progress that is left: in all, and for one digest.
    left, patience = connection.settings.timeout, _STRAGGLER_SECONDS
    while True:
        request = DigestRequest(cluster=connection.open().cluster, id=connection.random_id())
        most_read, idle = 0, 0.0
        while True:
            began = clock.monotonic()
            shards = [shard.replicas for shard in connection.ask("Verify", request).shards]
            for index, replicas in enumerate(shards):
                if result := _compare(index, replicas):
                    found.setdefault(index, result)
            unsettled = {index: each for index, each in enumerate(shards) if index not in found}
            if not unsettled:
                return [found[index] for index in range(len(shards))]
            if left < 0:
                raise Unavailable(_why_not(unsettled), tuple(unsettled))
            clock.sleep(_PAUSE_SECONDS)
            replies = [each for replicas in unsettled.values() for each in replicas]
            if (read := sum(each.progress for each in replies)) > most_read:
                most_read = read
            else:
                left, idle = left - (clock.monotonic() - began), idle + (clock.monotonic() - began)
            if idle > patience and not any(map(_is_worth_waiting_for, replies)):
                patience *= 2
                break


def _is_worth_waiting_for(reply: DigestReply) -> bool:
    """It is at work, or it does not answer, and so would take no part in a new digest either."""
    return not (reply.digest or reply.problem) if reply.index else bool(reply.problem)


def _compare(index: int, replicas: Sequence[DigestReply]) -> ShardDigest | None:
    """None unless every replica has a digest, from one position. Those that have one must agree."""
    done = {number: each for number, each in enumerate(replicas) if each.digest}
    if len({each.index for each in done.values()}) != 1:
        return None
    position = next(iter(done.values())).index
    (digest, count), *others = Counter(each.digest for each in done.values()).most_common()
    if others:
        odd, usual = (
            [n for n, each in done.items() if (each.digest == digest) == side] for side in (False, True)
        )
        raise DataLoss(
            f"shard {index}: replica {' and '.join(map(str, odd))} differs from replica "
            f"{' and '.join(map(str, usual))} after record {position}"
        )
    return ShardDigest(index, position, digest.hex(), count) if count == len(replicas) else None


def _why_not(shards: dict[int, Sequence[DigestReply]]) -> str:
    causes = [
        f"replica {number} of shard {index}: {each.problem or 'it is not in step'}"
        for index, replicas in shards.items()
        for number, each in enumerate(replicas)
        if not each.digest
    ]
    return f"verify: no digest from {'; '.join(causes[:5]) or 'one position: the primaries keep changing'}"
