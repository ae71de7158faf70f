"""Giving a running cluster another number of shards or replicas."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from embedps._calls.failures import sequel
from embedps._core.checks import whole_number
from embedps._core.errors import InvalidArgument, NotFound, Unavailable
from embedps._core.limits import MAX_REPLICAS, MAX_SHARDS
from embedps._transport.connection import Connection
from embedps._transport.topology import GET_CLUSTER
from embedps.v1 import coordinator_pb2 as messages

_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class ScalingStatus:
    """A scaling to so many `shards` and `replicas`. `problem` is what it waits for, if anything.

    `phase` is "starting", "copying", "switching" or "giving up". Rows that change meanwhile are copied again,
    so `copied` may pass `rows`, which is 0 until it is known.
    """

    shards: int
    replicas: int
    phase: str
    copied: int = 0
    rows: int = 0
    problem: str = ""


@dataclass(frozen=True)
class ScaleResult:
    """New shards began with `rows`, and had no room for `dropped` more. Both are 0 if none were started."""

    shards: int
    replicas: int
    rows: int
    dropped: int


def scaling_of(holder: messages.Cluster | messages.Operation) -> ScalingStatus | None:
    if not holder.HasField("scaling"):
        return None
    its = holder.scaling
    return ScalingStatus(its.shards, its.replicas, its.phase, its.copied, its.rows, its.problem)


def scale(
    connection: Connection,
    shards: int | None,
    replicas: int | None,
    on_progress: Callable[[ScalingStatus], None] = lambda _: None,
) -> ScaleResult:
    if shards is None and replicas is None:
        raise InvalidArgument("scale: expected shards, replicas or both")
    request = messages.ScaleRequest(
        shards=None if shards is None else whole_number(shards, "scale: shards", 1, MAX_SHARDS),
        replicas=None if replicas is None else whole_number(replicas, "scale: replicas", 1, MAX_REPLICAS),
    )

    def report(operation: messages.Operation) -> None:
        if (status := scaling_of(operation)) is not None:
            on_progress(status)

    def result(done: messages.Operation, cluster: messages.Cluster) -> ScaleResult:
        size = request.shards or len(cluster.shards), request.replicas or cluster.replicas
        return ScaleResult(*size, done.rows, done.dropped)

    def finish(done: messages.Operation) -> ScaleResult:
        return sequel(connection.get_cluster, "the scaling itself is done", partial(result, done))

    return connection.change("Scale", request, finish, report)


def cancel_scaling(connection: Connection) -> None:
    connection.before_change("cancel_scaling")
    connection.ask("GetCluster", GET_CLUSTER, finish=lambda cluster: _cancel(connection, cluster.scaling))


def _cancel(connection: Connection, seen: messages.ScalingStatus) -> None:
    """`seen` was under way before the first attempt."""
    if not seen.id:
        raise NotFound("no scaling is under way")
    request = messages.CancelScalingRequest(cluster=connection.cluster or 0, scaling=seen.id)
    try:
        try:
            connection.ask("CancelScaling", request)
        except NotFound:
            # An attempt whose reply was lost may have cancelled it.
            if not _was_given_up(connection, seen):
                raise
    except Unavailable as error:
        raise Unavailable(str(error), resume=partial(_cancel, connection, seen)) from None
    _wait_until_given_up(connection)


def _was_given_up(connection: Connection, ended: messages.ScalingStatus) -> bool:
    now = connection.get_cluster()
    return now.id == connection.cluster and (len(now.shards), now.replicas) != (ended.shards, ended.replicas)


def _wait_until_given_up(connection: Connection) -> None:
    deadline = connection.deadline()
    try:
        # Another may begin as soon as this one has ended.
        while (status := scaling_of(connection.get_cluster(deadline))) and status.phase == "giving up":
            if deadline.left() < _PAUSE_SECONDS:
                raise Unavailable(status.problem or "the new shards are not gone yet")
            deadline.clock.sleep(_PAUSE_SECONDS)
    except Unavailable as error:
        message = f"the scaling is cancelled, and still being given up: {error}"
        raise Unavailable(message, resume=partial(_wait_until_given_up, connection)) from None
