"""The ids that a table's policy would evict last."""

from functools import partial

import numpy as np

from embedps._calls.failures import raise_failures
from embedps._core.errors import Error
from embedps._core.jit import Ints
from embedps._transport.connection import Connection
from embedps._transport.link import Link
from embedps._transport.retry import Deadline, until
from embedps._transport.topology import Topology
from embedps.v1.shard_pb2 import HottestReply, HottestRequest


def hottest(connection: Connection, incarnation: int, count: int) -> Ints:
    return connection.in_one_epoch(partial(_hottest, connection, incarnation, count, connection.deadline()))


def _hottest(
    connection: Connection, incarnation: int, count: int, deadline: Deadline, topology: Topology
) -> Ints:
    version = connection.tables[incarnation]
    request = HottestRequest(
        cluster=topology.cluster,
        epoch=topology.epoch,
        table=incarnation,
        revision=version.revision,
        count=count,
    )

    def ask(link: Link) -> HottestReply:
        return until(deadline, link.where, lambda wait: link.ask("Hottest", request, wait), topology.relocate)

    answers = connection.at_once(ask, topology.links)
    what = f"hottest of table {version.spec.name!r}"
    raise_failures(what, answers, lambda: hottest(connection, incarnation, count))
    replies = [each for each in answers if not isinstance(each, Error)]
    ids = np.frombuffer(b"".join(each.ids for each in replies), "<i8")
    scores = np.frombuffer(b"".join(each.scores for each in replies), "<i4")
    # Shards do not know each other's order of use, so equals take turns.
    ranks = np.concatenate([np.arange(len(each.ids) // 8) for each in replies])
    return ids[np.lexsort((ids, ranks, -scores))[:count]]
