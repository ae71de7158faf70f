"""`ShardProcesses` as actors on the Ray that this process is connected to."""

import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

import grpc
import ray

from embedps._core.errors import InvalidArgument, Unavailable
from embedps.v1.admin_pb2 import Log, NodeList, ReadLogsRequest
from embedps_server.launch import logs, named_actors
from embedps_server.launch.nodes.membership import list_nodes
from embedps_server.launch.own_shards import FixedShards
from embedps_server.launch.posts import plain_name
from embedps_server.launch.site_map import EpochPlaces

log = logging.getLogger("embedps")

_LOG_WAIT_S = 2.0


def read_logs(folder: Path, sources: Collection[str], request: ReadLogsRequest) -> list[Log]:
    """From the files, so that a shard need not answer to tell why it does not."""
    pieces = {
        name: logs.read_if_any(folder, name, request.lines, request.offsets.get(name))
        for name in request.sources
        if name in sources
    }
    return [Log(source=name, text=text, offset=offset) for name, (text, offset) in pieces.items()]


def restart_actor(name: str, force: bool, context: grpc.ServicerContext) -> int:
    """Returns the next process's id, once that serves."""
    actor = named_actors.find(name)
    if actor is None:
        raise Unavailable(f"{name} is not running")
    old_pid = named_actors.ask_all([name], "ping").get(name)
    if old_pid is None:
        log.warning("killing %s, which does not answer: an operator asked for a restart", name)
        ray.kill(actor, no_restart=False)
    else:
        log.info("restarting %s: an operator asked for it", name)
        actor.restart.remote(not force)
    while context.is_active() and named_actors.find(name):
        state = named_actors.ask_all([name], "state", 0.5).get(name)
        if state and state.serving and state.pid != old_pid:
            return int(state.pid)
        time.sleep(0.05)
    raise Unavailable(f"{name} is not back yet; see psctl logs {plain_name(name)}")


class ShardActors:
    def __init__(self, log_folder: Path | None, shards: FixedShards) -> None:
        """`log_folder` is None if the shards may be on other machines."""
        self._log_folder, self._shards = log_folder, shards

    def present(self) -> EpochPlaces:
        self._shards.catch_up()
        return self._shards.site_map.present

    def read_logs(self, request: ReadLogsRequest) -> list[Log]:
        names = {plain_name(name): name for name in self._shards.site_map.present.names()}
        if self._log_folder:
            return read_logs(self._log_folder, names, request)
        answers = {
            source: actor.read_log.remote(request.lines, request.offsets.get(source))
            for source in request.sources
            if source in names and (actor := named_actors.find(names[source]))
        }
        pieces = named_actors.gather(answers, _LOG_WAIT_S)
        return [Log(source=name, text=text, offset=offset) for name, (text, offset) in pieces.items()]

    def restart(self, name: str, force: bool, context: grpc.ServicerContext) -> int:
        return restart_actor(name, force, context)

    def stop(self) -> list[str]:
        self._shards.stop()
        return named_actors.remove(post.name for _, post in self._shards.site_map.posts())

    def dismiss(self) -> None:
        """There is no other coordinator."""

    def list_nodes(self) -> NodeList:
        sites = self.present().sites
        # On someone else's Ray, an identity is a resource that only that node has.
        up = [site.identity for site in sites] if self._log_folder else list(ray.cluster_resources())
        listed = list_nodes(self._shards.site_map, up)
        listed.is_even = True
        return listed

    def drain(self, name: str, undo: bool) -> NodeList:
        self._refuse()

    def remove(self, name: str, accept_loss: bool) -> NodeList:
        self._refuse()

    def rebalance(self) -> NodeList:
        return self.list_nodes() if self._log_folder else self._refuse()

    def _refuse(self) -> NoReturn:
        raise InvalidArgument("only replicas on joined nodes can move: see psctl up --nodes and psctl join")
