"""Rules 1, 3 and 4 on the coordinator: the next entry for a shard in the catalog."""

import copy
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from embedps.v1.replication_pb2 import Group, PollReply
from embedps_server.replication.life import Member, in_step

# A replica is down once so many polls in a row have failed. The clock that counts is the poller's own.
MISSES = 3


class Sighting(NamedTuple):
    """What the coordinator knows of one replica."""

    # Its last answer, and the polls that have failed since.
    reply: PollReply | None = None
    misses: int = 0
    problem: str = ""

    @property
    def answer(self) -> PollReply | None:
        return None if self.misses else self.reply

    @property
    def is_down(self) -> bool:
        return self.misses >= MISSES


class Decision(NamedTuple):
    group: Group
    # For an election: why there was one.
    cause: str = ""
    # Whether nothing has failed.
    is_planned: bool = False
    # Whether it completes a move.
    has_moved: bool = False


def is_served(group: Group, sightings: Sequence[Sighting]) -> bool:
    """Whether the primary was last seen to lead."""
    reply = sightings[group.primary.replica].reply
    return reply is not None and reply.leads and (reply.term, reply.process) == (group.term, group.process)


def answering_in_step(group: Group, sightings: Sequence[Sighting]) -> list[int]:
    members = in_step(group)
    return [n for n, each in enumerate(sightings) if each.answer and Member(n, each.answer.life) in members]


def eligible(group: Group, sightings: Sequence[Sighting], has_rows: bool) -> list[int]:
    """Rule 3: the replicas that answer, and are known to have every acknowledged record."""
    answers = {replica: answer for replica, each in enumerate(sightings) if (answer := each.answer)}
    if not has_rows:
        return list(answers)
    if not group.term:
        # The shard has had a single replica.
        return [replica for replica, answer in answers.items() if replica == 0 and answer.cluster]
    if group.replicas == 1 and 0 in answers and answers[0].last_term == group.term:
        # It has had nobody to fall behind, so after a reboot it goes on with what it has.
        return [0]
    return answering_in_step(group, sightings)


def furthest(replicas: Iterable[int], sightings: Sequence[Sighting]) -> int:
    def rank(replica: int) -> tuple[int, int, int, int]:
        reply = sightings[replica].reply
        assert reply is not None
        return bool(reply.cluster), reply.last_term, reply.end, -replica

    return max(replicas, key=rank)


def elect(group: Group, replica: int, sightings: Sequence[Sighting]) -> Group:
    """The others stay in step until the new primary leads: it may fail first, and leave only them."""
    reply = sightings[replica].reply
    assert reply is not None
    member, members = Member(replica, reply.life), in_step(group)
    return Group(
        term=1 + max(group.term, *(each.reply.term for each in sightings if each.reply is not None)),
        version=group.version,
        primary=member.to_message(),
        process=reply.process,
        in_step=[each.to_message() for each in (sorted(members) if member in members else [member])],
        replicas=len(sightings),
        moving=group.moving if group.HasField("moving") else None,
    )


def decide(group: Group, sightings: Sequence[Sighting], has_rows: bool, minds_disks: bool) -> Decision | None:
    """Without `has_rows`, any replica will do. Only with `minds_disks` is a bad disk a cause."""
    has_seen_all = all(each.reply is not None or each.is_down for each in sightings)
    if not (has_seen_all or is_served(group, sightings)):
        return None
    candidates = eligible(group, sightings, has_rows)
    if cause := _why_elect(group, sightings, candidates if minds_disks else ()):
        fit = [replica for replica in candidates if not _write_error(sightings[replica])] or candidates
        return Decision(elect(group, furthest(fit, sightings), sightings), cause) if fit else None
    return _proposed(group, sightings) if is_served(group, sightings) else None


def _proposed(group: Group, sightings: Sequence[Sighting]) -> Decision | None:
    """Rule 4: the primary says who is in step, for the version after the one that it knows."""
    reply = sightings[group.primary.replica].reply
    if reply is None or not reply.proposal or reply.version != group.version:
        return None
    proposed = copy.deepcopy(group)
    proposed.version += 1
    del proposed.in_step[:]
    proposed.in_step.extend(reply.proposal)
    return Decision(proposed)


def _write_error(sighting: Sighting) -> str:
    return sighting.reply.write_error if sighting.reply is not None else ""


def _why_elect(group: Group, sightings: Sequence[Sighting], candidates: Collection[int]) -> str:
    if not group.term:
        return "the shard has had no primary"
    name, sighting = f"replica {group.primary.replica}", sightings[group.primary.replica]
    if sighting.is_down:
        return f"{name} does not answer: {sighting.problem}"
    if (reply := sighting.answer) is None:
        return ""
    if not group.process:
        return "the catalog was rebuilt"
    if reply.process != group.process:
        return f"{name} has restarted"
    if reply.life != group.primary.life:
        return f"{name} has lost records"
    if reply.term > group.term:
        return f"{name} has heard of a later term"
    if reply.write_error and not all(_write_error(sightings[replica]) for replica in candidates):
        return f"{name} cannot write: {reply.write_error}"
    return ""
