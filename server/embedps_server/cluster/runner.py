"""The process that runs one node: a head, a node that joins one, or a deployment onto someone's Ray."""

import contextlib
import json
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

from . import addresses, logs, run_marker
from .errors import ClusterError, error_kind, invalid
from .keeper import REJOIN, kill_session
from .launcher import spawn
from .ray_node import RayNode, prepare_environment, ray_folder
from .settings import COORDINATOR, ClusterSettings, Plan, shard_name

log = logging.getLogger("embedps")

_POLL_S = 0.2
# Long enough for every joined node to see that it is dismissed.
_FAREWELL_S = 1.5


class _Runner:
    def __init__(self, plan: Plan, scratch: Path, keeper: int) -> None:
        self._plan = plan
        self._keeper = keeper
        self._finishing = threading.Lock()
        self._undo_deployment: Callable[[], object] = lambda: None
        self._scratch = scratch
        self._ray: RayNode | None = None
        # Ray's processes inherit stdout, and must not write among the events.
        self._events = os.dup(1)
        os.dup2(2, 1)

    def _tell(self, **event: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._events, json.dumps(event).encode() + b"\n")

    def _progress(self, text: str, listening: bool = False) -> None:
        log.info("%s", text)
        self._tell(progress=text, listening=listening)

    def _ready(self, text: str) -> None:
        log.info("%s", text)
        self._tell(ready=text)

    def _start_warm_up(self) -> None:
        self._warm_up = spawn("warm_up", self._plan, new_session=False)

    def _finish_warm_up(self) -> None:
        for event in map(json.loads, self._warm_up.stdout or ()):
            if "error" in event:
                raise ClusterError(event["kind"], event["error"])
            self._progress(event["progress"])
        if self._warm_up.wait():
            last_lines = (self._plan.node.logs / "node.stderr").read_text(errors="replace").splitlines()[-8:]
            raise ClusterError("Error", "the kernels did not load:\n" + "\n".join(last_lines))

    def _connect(self, address: str, namespace: str, temp_dir: str | None) -> None:
        import ray

        # Ray adds the working folder to every actor's import path.
        with contextlib.chdir(self._scratch):
            ray.init(
                address,
                namespace=namespace,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=temp_dir,
            )

    def _check_ports(self, cluster: ClusterSettings) -> None:
        count = 1 if cluster.nodes or cluster.ray_address else 1 + cluster.shards
        for first in filter(None, (cluster.port, cluster.metrics_port)):
            addresses.check_free(self._plan.node.host, range(first, first + count))

    def _announce(self, cluster: ClusterSettings, address: str) -> None:
        shards = f"{cluster.shards} shard{'s' * (cluster.shards != 1)}"
        self._ready(f"serving at {addresses.join_address(address, cluster.port)} with {shards}")

    def head(self, cluster: ClusterSettings) -> int:
        node = self._plan.node
        self._check_ports(cluster)
        self._start_warm_up()
        ip = addresses.resolve(node.advertise) if cluster.nodes else addresses.LOOPBACK
        addresses.check_free(ip, [cluster.ray_port])
        self._ray = RayNode(node, self._scratch, ip, port=cluster.ray_port)
        self._connect(self._ray.address, "embedps", str(ray_folder(self._scratch)))
        from .deployment import deploy

        self._finish_warm_up()
        if cluster.nodes:
            where = addresses.join_address(node.advertise, cluster.ray_port)
            self._progress(
                f"waiting for nodes ({cluster.nodes}): on each, run psctl join {where}", listening=True
            )
        for index in deploy(cluster, node):
            log.warning("%s is waiting for the node that has its folder", shard_name(index))
        self._announce(cluster, node.advertise)
        code = self._watch(self._ray)
        if code == 0 and cluster.nodes:
            time.sleep(_FAREWELL_S)
        return code

    def join(self, head: str) -> int:
        node = self._plan.node
        self._start_warm_up()
        self._finish_warm_up()
        if not addresses.accepts_connections(head):
            self._progress(f"waiting for the head at {head}")
            while not addresses.accepts_connections(head):
                time.sleep(_POLL_S)
        host, port = addresses.split_address(head)
        head_ip = addresses.resolve(host)
        ip = addresses.own_ip_towards(head_ip)
        try:
            self._ray = RayNode(node, self._scratch, ip, head=addresses.join_address(head_ip, port))
        except Exception:
            if addresses.accepts_connections(head):
                raise
            log.warning("the head went away while this node was joining")
            return REJOIN
        self._ready(f"joined {head} as {node.advertise}")
        return self._watch(self._ray, head)

    def deploy_onto(self, cluster: ClusterSettings, ray_address: str) -> int:
        node = self._plan.node
        self._check_ports(cluster)
        if ray_address != "auto" and not addresses.accepts_connections(ray_address):
            raise ClusterError("Unavailable", f"no Ray cluster answers at {ray_address}")
        self._start_warm_up()
        import ray

        from .deployment import deploy, remove

        try:
            self._connect(ray_address, f"embedps-{cluster.port}", None)
        except ray.exceptions.AuthenticationError:
            advice = "set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to its token"
            raise ClusterError(
                "Unauthenticated", f"the Ray cluster at {ray_address} refuses us; {advice}"
            ) from None
        except ConnectionError as error:
            raise ClusterError("Unavailable", f"{error}. psctl up must run on one of its nodes") from None
        ips = {ray_node["NodeManagerAddress"] for ray_node in ray.nodes() if ray_node["Alive"]}
        if not addresses.is_wildcard(node.host) and ips != {addresses.resolve(node.host)}:
            raise invalid(f"Ray's nodes are at {', '.join(sorted(ips))}, not {node.host}: use --host 0.0.0.0")
        if ray.util.list_named_actors():
            raise ClusterError(
                "AlreadyExists", f"this Ray cluster already runs embedps on port {cluster.port}"
            )
        self._finish_warm_up()
        self._undo_deployment = lambda: remove([*map(shard_name, range(cluster.shards)), COORDINATOR])
        deploy(cluster, node)
        self._undo_deployment = lambda: None
        self._announce(cluster, ray.util.get_node_ip_address())
        ray.shutdown()
        return 0

    def _watch(self, ray_node: RayNode, head: str | None = None) -> int:
        while not ray_node.dismissed():
            if head and ray_node.head_was_replaced(head):
                log.warning("the head was started again: restarting this node to join it")
                return REJOIN
            if death := ray_node.dead_process():
                raise ClusterError("Unavailable", death)
            time.sleep(_POLL_S)
        return 0

    def _stop_servers(self) -> None:
        """Have this node's actors stop cleanly, and wait for those that can."""
        if self._ray is None:
            return
        from .actors import STOP_FILE

        (self._scratch / STOP_FILE).touch()
        while any(_is_working(run.pid) for run in run_marker.running_on(self._plan.node.logs, self._ray.id)):
            time.sleep(0.02)
        log.info("this node has stopped")

    def finish(self, code: int, error: Exception | None = None) -> NoReturn:
        """End this node. Of two threads that call it, the first decides how."""
        self._finishing.acquire()
        try:
            if error:
                kind = error_kind(error)
                log.error("%s", error, exc_info=None if kind else error)
                self._tell(error=str(error), kind=kind or "Error")
            self._undo_deployment()
            self._stop_servers()
        finally:
            kill_session(os.getpid())
            if os.getppid() != self._keeper:
                shutil.rmtree(self._scratch, ignore_errors=True)
            # Ray's exit handlers would wait for the processes just killed.
            os._exit(code)

    def run(self) -> int:
        plan = self._plan
        if plan.cluster is None:
            assert plan.head is not None
            return self.join(plan.head)
        if plan.cluster.ray_address:
            return self.deploy_onto(plan.cluster, plan.cluster.ray_address)
        return self.head(plan.cluster)


def _is_working(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    return False


def main() -> None:
    plan, scratch, keeper = Plan.from_json(sys.stdin.readline()), Path(sys.argv[1]), int(sys.argv[2])
    logs.log_to(plan.node.logs, logs.NODE)
    prepare_environment(plan, scratch, keeper)
    runner = _Runner(plan, scratch, keeper)

    def stop_with_stdin() -> None:
        # The keeper closes it, or dies. A signal would have to wait for Ray's calls, or break them.
        while os.read(0, 1):
            pass
        runner.finish(0)

    threading.Thread(target=stop_with_stdin, daemon=True).start()
    try:
        runner.finish(runner.run())
    except Exception as error:
        runner.finish(1, error)


if __name__ == "__main__":
    main()
