"""Before a node stops, backups on other nodes take over from its primaries."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import grpc

from embedps._core.errors import Error, Unavailable
from embedps._wire.channel import call_metadata, open_channel
from embedps._wire.grpc_errors import error_from, is_refusal
from embedps.v1.coordinator_pb2 import Cluster, GetClusterRequest, PromoteReplicaRequest
from embedps.v1.coordinator_pb2_grpc import CoordinatorStub
from embedps_server.launch.settings import NodeSettings

log = logging.getLogger("embedps")

# For all of it. Docker kills a container 10 s after SIGTERM, unless it is told otherwise.
_SECONDS = 5.0
_ANSWER_SECONDS, _POLL_SECONDS = 1.0, 0.05


def successors(cluster: Cluster, is_leaving: Callable[[Cluster.Replica], bool]) -> dict[int, int]:
    """By shard whose primary leaves, a backup that stays: the one whose node leads the fewest shards."""
    leads = Counter(
        each.node for shard in cluster.shards for each in shard.replicas if each.role == "primary"
    )
    chosen = {}
    for index, shard in enumerate(cluster.shards):
        backups = [
            (leads[each.node], number, each.node)
            for number, each in enumerate(shard.replicas)
            if each.role == "backup" and not each.problem and not is_leaving(each)
        ]
        if backups and any(each.role == "primary" and is_leaving(each) for each in shard.replicas):
            _, chosen[index], node = min(backups)
            leads[node] += 1
    return chosen


class _Handover:
    def __init__(self, node: NodeSettings, stubs: dict[str, Any]) -> None:
        self._node, self._stubs = node, stubs
        self._deadline = time.monotonic() + _SECONDS

    def _call(self, method: str, request: object) -> Any:
        """A coordinator that fails is not asked again: it may be stopping too."""
        error: Error = Unavailable("it takes too long")
        for address, stub in list(self._stubs.items()):
            if (left := self._deadline - time.monotonic()) <= 0:
                break
            try:
                return getattr(stub, method)(
                    request, min(left, _ANSWER_SECONDS), call_metadata(self._node.token)
                )
            except grpc.RpcError as failure:
                error = error_from(failure, f"the coordinator at {address}")
                if is_refusal(failure):
                    break
                del self._stubs[address]
        raise error

    def _is_here(self, replica: Cluster.Replica) -> bool:
        # Several nodes may share a machine.
        return replica.node == self._node.advertise and Path(replica.folder).is_relative_to(
            self._node.data_dir
        )

    def _shards(self) -> Cluster:
        cluster: Cluster = self._call("GetCluster", GetClusterRequest(follows_scaling=True))
        return cluster

    def run(self) -> None:
        """Each shard once: nodes that stop together would pass it back and forth."""
        handed = {}
        for shard, replica in successors(self._shards(), self._is_here).items():
            try:
                self._call("PromoteReplica", PromoteReplicaRequest(shard=shard, replica=replica))
            except Error as error:
                log.info("shard %d is not handed over: %s", shard, error)
            else:
                log.info("handed shard %d over to replica %d, since this node is stopping", shard, replica)
                handed[shard] = replica
        # A term begins only once every replica in step has its first record, and that includes those here.
        while handed and self._is_pending(handed):
            time.sleep(_POLL_SECONDS)

    def _is_pending(self, handed: dict[int, int]) -> bool:
        shards = dict(enumerate(self._shards().shards))
        for index, replica in handed.items():
            roles = [each.role for each in shards.get(index, Cluster.Shard()).replicas]
            if "primary" not in roles and roles[replica : replica + 1] == ["backup"]:
                return True
        return False


def hand_over(node: NodeSettings, coordinators: Sequence[str]) -> None:
    """Returns within seconds, whatever happens. A primary that is left fails over, as after a kill."""
    if not coordinators:
        return
    try:
        with ExitStack() as stack:
            channels = {
                each: stack.enter_context(open_channel(each, node.ca_file or node.cert_file))
                for each in coordinators
            }
            _Handover(node, {address: CoordinatorStub(each) for address, each in channels.items()}).run()
    except Exception as error:
        log.info(
            "stopping without a complete handover of primaries: %s",
            error,
            exc_info=not isinstance(error, Error),
        )
