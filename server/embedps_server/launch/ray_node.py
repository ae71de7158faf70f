"""Start Ray's processes on this machine as a Ray of one node, which contacts nothing but loopback.

This is what `ray start --block` does, less the dashboard, the autoscaler and the log monitor, which it
cannot leave out. It is the only module that uses Ray's private API.
"""

import os
import secrets
import socket
import sys
from pathlib import Path
from typing import Any

from embedps_server.machine.addresses import LOOPBACK

# Actors inherit these from their node.
SCRATCH_VARIABLE = "EMBEDPS_NODE_SCRATCH"
KEEPER_VARIABLE = "EMBEDPS_NODE_KEEPER"
# Made in the scratch folder, it has the node's actors stop, and then the node. That works without Ray.
STOP_FILE = "stop"

# Rows never pass through the object store; this is about the least that Ray accepts.
_OBJECT_STORE_BYTES = 80 << 20
_MINIMAL_RAY = str(Path(__file__).with_name("minimal_ray"))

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
}


def keep_ray_quiet() -> None:
    """Set what Ray reads when it is imported. This much is for someone else's Ray too."""
    os.environ.update(_QUIET)


def prepare_own_ray(scratch: Path, keeper: int) -> None:
    """Set what Ray reads when it is imported."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(_OWN_NODE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ[SCRATCH_VARIABLE] = str(scratch)
    os.environ[KEEPER_VARIABLE] = str(keeper)
    sys.path.insert(0, _MINIMAL_RAY)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_MINIMAL_RAY, os.environ.get("PYTHONPATH")]))
    keep_ray_quiet()


def ray_folder(scratch: Path) -> Path:
    # Ray opens its folder to every user, so it gets one inside our private one.
    return scratch / "ray"


class RayNode:
    """Ray's processes here. The kernel kills them if the calling thread ends."""

    def __init__(self, scratch: Path) -> None:
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        class PrivateNode(Node):
            def start_api_server(self, **_: Any) -> None:
                pass

            def _get_unused_port(self, allocated_ports: Any = None) -> int:
                """Older Rays pick their ports beforehand, and try them on every interface."""
                while True:
                    with socket.socket() as probe:
                        probe.bind((LOOPBACK, 0))
                        if (port := probe.getsockname()[1]) not in (allocated_ports or ()):
                            return port

        home = str(Path.home())
        parameters = RayParams(
            node_ip_address=LOOPBACK,
            gcs_server_port=0,
            num_cpus=0,
            num_gpus=0,
            # Finding a TPU, Ray would ask the cloud's metadata service about it.
            resources={"TPU": 0},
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
            self._node = PrivateNode(parameters, head=True, shutdown_at_exit=False)
        finally:
            os.environ["HOME"] = home
        self.address: str = self._node.gcs_address

    def dead_process(self) -> str | None:
        for name, process in self._node.dead_processes():
            return f"Ray's {name} ended with code {process.returncode}"
        return None
