"""Rule 8 on the coordinator: how replicas come, go and move."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from embedps.v1.replication_pb2 import Group
from embedps_server.replication.election import (
    Decision,
    Sighting,
    answering_in_step,
    elect,
    furthest,
    is_served,
)
from embedps_server.replication.life import Member, in_step


class Shape(NamedTuple):
    """As in `Group`. While one is `moving`, the last replica is its successor."""

    replicas: int
    moving: int | None = None


def shape_of(group: Group) -> Shape:
    return Shape(group.replicas, group.moving if group.HasField("moving") else None)


def reshape(group: Group, sightings: Sequence[Sighting], wanted: Shape) -> Decision | None:
    """The next step towards `wanted`, if there is one that is safe now."""
    if not (is_served(group, sightings) and sightings[group.primary.replica].answer):
        return None
    shape, safe = shape_of(group), answering_in_step(group, sightings)
    if shape.moving is None:
        return None if shape == wanted else _resize(group, sightings, wanted)
    successor, is_abandoned = shape.replicas - 1, shape != wanted
    # It is too late to abandon a move once the replica itself is out of step.
    if successor in safe and not (is_abandoned and shape.moving in safe):
        return _complete_move(group, sightings, shape.moving)
    return _resize(group, sightings, Shape(shape.replicas - 1)) if is_abandoned else None


def _resize(group: Group, sightings: Sequence[Sighting], shape: Shape) -> Decision | None:
    """The last ones come or go. One that is in step goes only once all that stay are in step too."""
    staying = range(min(len(sightings), shape.replicas))
    loses_a_member = any(member.replica not in staying for member in group.in_step)
    if loses_a_member and not set(staying) <= set(answering_in_step(group, sightings)):
        return None
    if (resized := _next_term(group, sightings, {each: each for each in staying}, shape)) is None:
        return None
    return Decision(resized, f"the number of replicas is now {shape.replicas}", is_planned=True)


def _complete_move(group: Group, sightings: Sequence[Sighting], moving: int) -> Decision | None:
    """The successor, which is in step, takes the number of the one that goes."""
    successor = group.replicas - 1
    numbers = {each: each for each in range(successor) if each != moving} | {successor: moving}
    if (moved := _next_term(group, sightings, numbers, Shape(group.replicas - 1))) is None:
        return None
    return Decision(moved, f"replica {moving} has moved", is_planned=True, has_moved=True)


def _next_term(
    group: Group, sightings: Sequence[Sighting], numbers: Mapping[int, int], shape: Shape
) -> Group | None:
    """One that stays and is in step leads it. `numbers` takes those that stay to their next numbers."""
    if not (candidates := [each for each in answering_in_step(group, sightings) if each in numbers]):
        return None
    primary = (
        group.primary.replica if group.primary.replica in candidates else furthest(candidates, sightings)
    )
    elected = elect(group, primary, sightings)
    members = sorted(Member(numbers[replica], life) for replica, life in in_step(group) if replica in numbers)
    return Group(
        term=elected.term,
        version=elected.version,
        primary=Member(numbers[primary], elected.primary.life).to_message(),
        process=elected.process,
        in_step=[member.to_message() for member in members],
        replicas=shape.replicas,
        moving=shape.moving,
    )
