"""`ShardProcesses` as actors on the Ray that this process is connected to."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path

import grpc
import ray

from embedps._core.errors import Unavailable
from embedps.v1.admin_pb2 import Log, ReadLogsRequest, RestartShardRequest
from embedps_server.launch import logs, named_actors
from embedps_server.launch.settings import shard_name

log = logging.getLogger("embedps")

_LOG_WAIT_S = 2.0


class ShardActors:
    def __init__(self, log_folder: Path | None, names: Iterable[str]) -> None:
        """`log_folder` is None if the shards may be on other machines."""
        self._log_folder = log_folder
        self._names = list(names)

    def read_logs(self, request: ReadLogsRequest) -> list[Log]:
        wanted = {name: request.offsets.get(name) for name in request.sources if name in self._names}
        if folder := self._log_folder:
            # From the files, so that a shard need not answer to tell why it does not.
            pieces = {name: logs.read_if_any(folder, name, request.lines, at) for name, at in wanted.items()}
        else:
            answers = {
                name: actor.read_log.remote(request.lines, offset)
                for name, offset in wanted.items()
                if (actor := named_actors.find(name))
            }
            pieces = named_actors.gather(answers, _LOG_WAIT_S)
        return [Log(source=name, text=text, offset=offset) for name, (text, offset) in pieces.items()]

    def restart(self, request: RestartShardRequest, context: grpc.ServicerContext) -> int:
        name = shard_name(request.index, request.replica)
        actor = named_actors.find(name)
        if actor is None:
            raise Unavailable(f"{name} is not running")
        old_pid = named_actors.ask_all([name], "ping").get(name)
        if old_pid is None:
            log.warning("killing %s, which does not answer: an operator asked for a restart", name)
            ray.kill(actor, no_restart=False)
        else:
            log.info("restarting %s: an operator asked for it", name)
            actor.restart.remote(not request.force)
        while context.is_active():
            state = named_actors.ask_all([name], "state", 0.5).get(name)
            if state and state.serving and state.pid != old_pid:
                return int(state.pid)
            time.sleep(0.05)
        raise Unavailable(f"{name} is not back yet; see psctl logs {name}")

    def stop(self) -> list[str]:
        return named_actors.remove(self._names)

    def dismiss(self) -> None:
        """There is no other coordinator."""
