"""Start Ray's processes on this machine so that they contact nothing but the cluster's own nodes.

This is what `ray start --block` does, less the dashboard, the autoscaler and the log monitor, which it
cannot leave out. It is the only module that uses Ray's private API.
"""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from .addresses import accepts_connections
from .errors import ClusterError
from .settings import NodeSettings, Plan

log = logging.getLogger("embedps")

# Actors inherit these from their node.
PLAN_VARIABLE = "EMBEDPS_NODE_PLAN"
SCRATCH_VARIABLE = "EMBEDPS_NODE_SCRATCH"
KEEPER_VARIABLE = "EMBEDPS_NODE_KEEPER"

_DISMISSED_KEY = b"dismissed"
_KEY_SPACE = b"embedps"
# Rows never pass through the object store; this is about the least that Ray accepts.
_OBJECT_STORE_BYTES = 80 << 20

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Or Ray looks for this machine's address with a socket aimed at a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or, under `uv run`, Ray uploads the working folder and builds an environment per actor.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_OWN_NODE = {
    "RAY_AUTH_MODE": "token",
    # Shards keep to their own memory budget; the monitor would kill the largest.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": str(max(os.cpu_count() or 1, 4)),
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_ROTATION_MAX_BYTES": str(10 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    # A node that refuses connections is dead after 5 s, a silent one after about a minute.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "RAY_raylet_liveness_self_check_interval_ms": "3000",
    # Shards go on serving while the head is away.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(20 * 24 * 3600),
}


def prepare_environment(plan: Plan, scratch: Path, keeper: int) -> None:
    """Set what Ray reads when it is imported. `plan.ray_token` is None for someone else's cluster."""
    if plan.ray_token is not None:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]
        os.environ.update(_OWN_NODE, RAY_AUTH_TOKEN=plan.ray_token)
        os.environ[PLAN_VARIABLE] = plan.to_json()
        os.environ[SCRATCH_VARIABLE] = str(scratch)
        os.environ[KEEPER_VARIABLE] = str(keeper)
    os.environ.update(_QUIET)


def ray_folder(scratch: Path) -> Path:
    # Ray opens its folder to every user, so it gets one inside our private one.
    return scratch / "ray"


def pin_of(node: NodeSettings) -> str:
    """The Ray resource that only this node has, and has again when it restarts."""
    return "embedps-" + hashlib.sha256(os.fsencode(f"{node.advertise} {node.data_dir}")).hexdigest()[:16]


class RayNode:
    """Ray's processes here. The kernel kills them if the calling thread ends."""

    def __init__(
        self, node: NodeSettings, scratch: Path, ip: str, *, port: int = 0, head: str | None = None
    ) -> None:
        from ray._private.node import Node
        from ray._private.parameter import RayParams
        from ray.exceptions import AuthenticationError

        class NodeWithoutDashboard(Node):
            def start_api_server(self, **_: Any) -> None:
                pass

        home = str(Path.home())
        parameters = RayParams(
            node_ip_address=ip,
            gcs_address=head,
            gcs_server_port=None if head else port,
            num_cpus=0,
            num_gpus=0,
            # Finding a TPU, Ray would ask the cloud's metadata service about it.
            resources={pin_of(node): 1, "TPU": 0},
            memory=1 << 30,
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=str(ray_folder(scratch)),
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            # One malloc arena lets a shard's threads reuse each other's buffers. It is too late to ask
            # for that once Ray's own threads have started.
            env_vars={"HOME": home, "MALLOC_ARENA_MAX": "1"},
        )
        # Should a release of Ray start its dashboard after all, this file keeps it from asking the
        # metadata services which cloud it is in.
        (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = str(scratch)
        try:
            self._node = NodeWithoutDashboard(parameters, head=head is None, shutdown_at_exit=False)
        except AuthenticationError:
            raise ClusterError("Unauthenticated", f"the head at {head} has another join token") from None
        finally:
            os.environ["HOME"] = home
        self.address: str = self._node.gcs_address
        self.id: str = self._node.node_id
        self._head_answers = True

    def dead_process(self) -> str | None:
        for name, process in self._node.dead_processes():
            return f"Ray's {name} ended with code {process.returncode}"
        return None

    def dismissed(self) -> bool:
        """Whether `dismiss_nodes` was called. False while the head does not answer."""
        try:
            dismissed = self._node.get_gcs_client().internal_kv_get(_DISMISSED_KEY, _KEY_SPACE, timeout=2)
        except Exception:
            if self._head_answers:
                log.warning("the head does not answer; this node's shards go on serving")
            self._head_answers = False
            return False
        if not self._head_answers:
            log.info("the head answers again")
        self._head_answers = True
        return bool(dismissed)

    def head_was_replaced(self, head: str) -> bool:
        """Whether another Ray cluster than the one that this node joined answers at `head`."""
        from ray._raylet import GcsClient  # type: ignore[attr-defined]
        from ray.exceptions import AuthenticationError

        if self._head_answers or not accepts_connections(head):
            return False
        try:
            return bool(GcsClient(address=head).cluster_id != self._node.cluster_id)
        except AuthenticationError:
            return True
        except Exception:
            return False


def dismiss_nodes() -> None:
    """From an actor: tell every node of this Ray cluster to end, and not to wait for another head."""
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(_DISMISSED_KEY, b"1", namespace=_KEY_SPACE)
