"""Asking the shards whether rows will fit, before any is written."""

from functools import partial

import grpc

from embedps._calls.failures import before_changes, raise_failures
from embedps._calls.specs import refresh_specs
from embedps._core.errors import CapacityExceeded, SpecChanged, Unavailable
from embedps._core.jit import Ints
from embedps._transport.connection import Connection
from embedps._transport.link import SCALED, Link
from embedps._transport.retry import Deadline, until
from embedps._transport.topology import Topology
from embedps.v1.shard_pb2 import CheckRoomRequest


def check_room(connection: Connection, incarnation: int, leaving: Ints, arriving: Ints, what: str) -> None:
    """Raise `CapacityExceeded` unless each shard can take its `arriving` rows once its `leaving` are gone.

    Nothing is set aside: other calls may take the room first. If the number of shards is another by now,
    it raises `Unavailable`, and the caller must count again.
    """
    deadline = connection.deadline()
    connection.in_one_epoch(partial(_check_room, connection, incarnation, leaving, arriving, what, deadline))


def _check_room(
    connection: Connection,
    incarnation: int,
    leaving: Ints,
    arriving: Ints,
    what: str,
    deadline: Deadline,
    topology: Topology,
) -> None:
    if len(arriving) != len(topology.links):
        raise Unavailable(f"{what}: {SCALED}; nothing was changed")

    def ask(link: Link) -> None:
        request = CheckRoomRequest(
            cluster=topology.cluster,
            epoch=topology.epoch,
            table=incarnation,
            leaving=int(leaving[link.index]),
            arriving=int(arriving[link.index]),
        )

        def attempt(timeout: float) -> None:
            request.revision = connection.tables[incarnation].revision
            try:
                link.ask("CheckRoom", request, timeout)
            except grpc.RpcError as failure:
                # An older shard does not know the question.
                if failure.code() != grpc.StatusCode.UNIMPLEMENTED:
                    raise

        while True:
            try:
                return until(deadline, link.where, attempt, topology.relocate)
            except SpecChanged:
                refresh_specs(connection, topology, link.index, [incarnation], deadline)

    answers = connection.at_once(ask, topology.links)
    try:
        raise_failures(what, answers, lambda: check_room(connection, incarnation, leaving, arriving, what))
    except CapacityExceeded as error:
        raise before_changes(error) from None
