"""After a scaling: what became of the calls that the old shards left in doubt."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from embedps._core.errors import Error
from embedps._transport.connection import Connection
from embedps._transport.retry import Deadline, until
from embedps._transport.shard_call import ShardCall
from embedps._transport.topology import Topology
from embedps._wire.layout import Columns
from embedps.v1.shard_pb2 import Reply, SettleReply, SettleRequest


def settle(connection: Connection, calls: Sequence[ShardCall], deadline: Deadline) -> dict[int, Error]:
    """Each call that was applied gets a reply, but for its rows. Returns the errors, by old shard."""

    def settle_one(call: ShardCall) -> None:
        answer = SettleReply()
        if call.is_in_doubt():
            answer = connection.in_one_epoch(partial(_ask_heir, call, deadline))
        call.settled(_as_reply(call, answer) if answer.applied else None)

    waiting = [call for call in calls if call.reply is None and call.changes]
    answers = connection.at_once(settle_one, waiting)
    return {call.link.index: error for call, error in zip(waiting, answers, strict=True) if error}


def _ask_heir(call: ShardCall, deadline: Deadline, topology: Topology) -> SettleReply:
    ticket = call.request.call.ticket
    heir = topology.links[ticket.session % len(topology.links)]
    request = SettleRequest(cluster=topology.cluster, epoch=topology.epoch, ticket=ticket)
    return topology.watched(
        until, deadline, heir.where, partial(heir.ask, "Settle", request), topology.relocate
    )


def _as_reply(call: ShardCall, answer: SettleReply) -> tuple[Reply, Columns]:
    numbers = np.array(answer.numbers, np.int64)
    if call.method == "Push":
        return Reply(), {"applied": numbers[:1], "stale": numbers[1:]}
    if call.method in ("Erase", "Clear"):
        return Reply(), {"erased": numbers}
    lengths = numbers[: len(call.request.call.tables)]
    return Reply(), {"evicted:lengths": lengths, "evicted:values": np.frombuffer(answer.evicted, "<i8")}
