"""A catalog from what the shards know."""

from typing import Any

from embedps._core.errors import DataLoss, Error, InvalidArgument, NotFound, Unavailable
from embedps._core.limits import MAX_TABLES
from embedps.v1.control_pb2 import RecallRequest
from embedps.v1.replication_pb2 import Group, PollReply, PollRequest
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import FIRST_EPOCH, CoordinatorConfig
from embedps_server.coordinator.grpc_shards import GrpcShards
from embedps_server.replication.election import Sighting, furthest
from embedps_server.replication.life import Member

_ANSWER_SECONDS = 5.0


def _all(answers: dict[int, Any]) -> list[Any]:
    """One that is away may be the only one with the last change, or the last records."""
    if problems := [str(answer) for answer in answers.values() if isinstance(answer, Error)]:
        raise Unavailable(f"every replica must answer: {'; '.join(problems[:3])}")
    return list(answers.values())


def _group_of(replies: list[PollReply]) -> Group:
    """Only the best replica is in step. The others follow it, which costs little if they are alike."""
    term = max(reply.term for reply in replies)
    if not term or not any(reply.cluster for reply in replies):
        return Group(term=term, replicas=len(replies))
    # Under training, a backup that was asked later may seem to be ahead of its primary.
    leading = [replica for replica, reply in enumerate(replies) if reply.leads and reply.term == term]
    best = furthest(leading or range(len(replies)), list(map(Sighting, replies)))
    member = Member(best, replies[best].life).to_message()
    return Group(term=term, primary=member, in_step=[member], replicas=len(replies))


def rebuilt_catalog(config: CoordinatorConfig, shards: GrpcShards, accept_loss: bool) -> Catalog:
    count, seats = config.shard_count, range(len(config.shards))
    recalled = _all(shards.ask_all("Recall", dict.fromkeys(seats, RecallRequest()), _ANSWER_SECONDS))
    changes = [reply.latest for reply in recalled if reply.HasField("latest")]
    if not changes:
        raise NotFound("no shard has any state, so there is nothing to rebuild a catalog from")
    if len(clusters := {change.cluster for change in changes}) > 1:
        raise DataLoss(f"the shards' folders are of {len(clusters)} different clusters")
    if (replicas := max(reply.replicas for reply in recalled)) > config.replicas:
        # One of those that are left out may be the only one in step.
        raise InvalidArgument(f"the folders are of a cluster with {replicas} replicas: start it with as many")
    with_state = {seat % count for seat in seats if recalled[seat].HasField("latest")}
    if not accept_loss and with_state == {seat % count for seat in seats if recalled[seat].is_retired}:
        raise InvalidArgument(
            "these shards have handed their rows to new ones, which may have been trained since: start from "
            "the folders of the later epoch or, if those are gone or incomplete, pass --accept-loss"
        )
    latest = max(changes, key=lambda change: (change.revision, change.id))
    catalog = Catalog(
        latest=latest,
        # Above that of any table that was dropped, to which a client may still have a handle.
        last_incarnation=latest.revision * MAX_TABLES,
        durable=config.durability != "none",
        tenure=max(reply.tenure for reply in recalled),
        last_retirement=max(reply.retirement for reply in recalled),
    )
    if latest.epoch > FIRST_EPOCH:
        # The numbers that standbys were started with may be outdated.
        catalog.unscaled.shards = latest.shards
        catalog.unscaled.replicas = catalog.replicas = config.replicas
    if replicas or config.replicas > 1:
        polls = {
            seat: PollRequest(epoch=config.epoch, shard=seat % count, replica=seat // count) for seat in seats
        }
        replies = _all(shards.ask_all("Poll", polls, _ANSWER_SECONDS))
        catalog.groups.extend(_group_of(replies[shard::count]) for shard in range(count))
    return catalog
