"""Rules 1, 3, 4 and 8 on the coordinator: the next entry for a shard in the catalog."""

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
    has_moved: bool = False


class Shape(NamedTuple):
    """As in `Group`."""

    replicas: int
    moving: int | None = None


def shape_of(group: Group) -> Shape:
    return Shape(group.replicas, group.moving if group.HasField("moving") else None)


def leads(group: Group, sighting: Sighting) -> bool:
    reply = sighting.reply
    return reply is not None and reply.leads and (reply.term, reply.process) == (group.term, group.process)


def eligible(group: Group, sightings: Sequence[Sighting], has_rows: bool) -> list[int]:
    """The replicas that answer, and are known to have every acknowledged record."""
    answers = {replica: answer for replica, each in enumerate(sightings) if (answer := each.answer)}
    if not has_rows:
        return list(answers)
    if not group.term:
        # The shard has had a single replica.
        return [replica for replica, answer in answers.items() if replica == 0 and answer.cluster]
    members = in_step(group)
    if group.replicas == 1 and 0 in answers and answers[0].last_term == group.term:
        # It has had nobody to fall behind, so after a reboot it goes on with what it has.
        return [0]
    return [replica for replica, answer in answers.items() if Member(replica, answer.life) in members]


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
        moving=shape_of(group).moving,
    )


def reshape(group: Group, sightings: Sequence[Sighting], wanted: Shape) -> Decision | None:
    """Replicas come and go only with a new term, which one that stays and is in step leads."""
    primary, shape = group.primary.replica, shape_of(group)
    if not (_is_served(group, sightings) and sightings[primary].answer):
        return None
    members = in_step(group)
    safe = [n for n, each in enumerate(sightings) if each.answer and Member(n, each.answer.life) in members]
    # By present number, the next one of each that stays.
    numbers = {replica: replica for replica in range(len(sightings))}
    arrival = shape.replicas - 1
    # It is too late to abandon a move once the replica itself is out of step.
    has_moved = shape.moving is not None and arrival in safe and (shape == wanted or shape.moving not in safe)
    if shape.moving is not None and has_moved:
        numbers[arrival], cause = numbers.pop(shape.moving), f"replica {shape.moving} has moved"
        wanted = Shape(arrival)
    elif shape == wanted:
        return None
    else:
        if shape.moving is not None:
            wanted = Shape(shape.replicas - 1)
        numbers = {replica: replica for replica in numbers if replica < wanted.replicas}
        cause = f"the number of replicas is now {wanted.replicas}"
        if any(member.replica not in numbers for member in members) and not numbers.keys() <= set(safe):
            return None
    if not (staying := [replica for replica in safe if replica in numbers]):
        return None
    elected = elect(group, primary if primary in staying else furthest(staying, sightings), sightings)
    renumbered = sorted(Member(numbers[replica], life) for replica, life in members if replica in numbers)
    reshaped = Group(
        term=elected.term,
        version=elected.version,
        primary=Member(numbers[elected.primary.replica], elected.primary.life).to_message(),
        process=elected.process,
        in_step=[member.to_message() for member in renumbered],
        replicas=wanted.replicas,
        moving=wanted.moving,
    )
    return Decision(reshaped, cause, is_planned=True, has_moved=has_moved)


def decide(group: Group, sightings: Sequence[Sighting], has_rows: bool, minds_disks: bool) -> Decision | None:
    """Without `has_rows`, any replica will do. Only with `minds_disks` is a bad disk a cause."""
    if any(each.reply is None and not each.is_down for each in sightings) and not _is_served(
        group, sightings
    ):
        return None
    candidates = eligible(group, sightings, has_rows)
    if cause := _why_elect(group, sightings, candidates if minds_disks else ()):
        fit = [replica for replica in candidates if not _write_error(sightings[replica])] or candidates
        return Decision(elect(group, furthest(fit, sightings), sightings), cause) if fit else None
    reply = sightings[group.primary.replica].reply
    if (
        reply is not None
        and _is_served(group, sightings)
        and reply.proposal
        and reply.version == group.version
    ):
        proposed = copy.deepcopy(group)
        proposed.version += 1
        del proposed.in_step[:]
        proposed.in_step.extend(reply.proposal)
        return Decision(proposed)
    return None


def _is_served(group: Group, sightings: Sequence[Sighting]) -> bool:
    return leads(group, sightings[group.primary.replica])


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
