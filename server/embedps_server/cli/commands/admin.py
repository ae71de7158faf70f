"""psctl down and psctl shard."""

import contextlib
import time
from typing import Annotated, Any

import typer

from embedps._core.errors import DataLoss, InvalidArgument, Unavailable
from embedps_server.cli.groups import command_group
from embedps_server.cli.options import Yes
from embedps_server.cli.output import printer
from embedps_server.cli.output.problems import IN_STEP
from embedps_server.cli.target import Target, with_target
from embedps_server.launch import logs as log_files
from embedps_server.launch.ray_node import keep_ray_quiet
from embedps_server.machine import addresses

shard_app = command_group("Restart one replica of a shard, or make it the primary.")

# Stopping and restarting take as long as a snapshot does.
Wait = Annotated[
    float, typer.Option(min=1, metavar="SECONDS", help="How long to wait for snapshots and recovery.")
]
Index = Annotated[int, typer.Argument(min=0, max=2**31, metavar="INDEX", help="The shard's number, from 0.")]


def _end_processes(target: Target, method: str, request: Any, wait: float, yes: bool) -> Any:
    """Make a call that would lose rows if durability is "none", asking first if it is."""
    from embedps.v1.admin_pb2 import ReadLogsRequest

    with target.calls() as call:
        # Within --timeout, so that a frozen coordinator does not hold us for all of --wait.
        call("ReadLogs", ReadLogsRequest(sources=[log_files.NODE]))
        try:
            return call(method, request, wait)
        except InvalidArgument as refusal:
            printer.confirm(f"{refusal}. Go ahead?", yes)
        request.discard_rows = True
        return call(method, request, wait)


@with_target
def down(
    target: Target,
    wait: Wait = 600,
    yes: Yes = False,
    ray_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Stop a cluster that was started with this option, even if its coordinator is lost. "
            "Run it on a node of that Ray cluster.",
        ),
    ] = None,
) -> None:
    """Stop the cluster, on all its nodes, and keep its data."""
    if ray_address:
        _down_through_ray(ray_address, addresses.split_address(target.coordinators[0])[1], wait, yes)
    else:
        _down_through_coordinator(target, wait, yes)


def _down_through_ray(ray_address: str, port: int, wait: float, yes: bool) -> None:
    keep_ray_quiet()
    from embedps_server.launch import existing_ray

    existing_ray.connect(ray_address, port)
    for name in existing_ray.stop_cluster(lambda loss: printer.confirm(f"{loss}. Go ahead?", yes), wait):
        printer.note(f"{name} did not answer, and was removed all the same")
    printer.result(f"stopped the cluster on port {port} of the Ray cluster at {ray_address}")


def _down_through_coordinator(target: Target, wait: float, yes: bool) -> None:
    import psutil

    from embedps.v1.admin_pb2 import ShutdownRequest

    try:
        reply = _end_processes(target, "Shutdown", ShutdownRequest(), wait, yes)
    except Unavailable as error:
        raise Unavailable(f"{error}. If it was started with --ray-address, give that here too") from None
    for name in reply.killed_replicas or [f"shard {index}" for index in reply.killed]:
        name = name.replace("-", " ")
        printer.note(f"{name} did not answer, and took no snapshot; if its node is up, stop it there")

    def still_there() -> bool:
        with contextlib.suppress(psutil.Error):
            last = psutil.Process(reply.last_pid)
            is_ours = reply.last_pid and abs(last.create_time() - reply.last_pid_started) < 1
            if is_ours and last.status() != psutil.STATUS_ZOMBIE:
                return True
        return target.is_listening()

    deadline = time.monotonic() + target.timeout
    while still_there():
        if time.monotonic() > deadline:
            raise Unavailable(f"the shards have stopped, but {target.address} has not yet")
        time.sleep(0.05)
    printer.result(f"stopped the cluster at {target.address}")


def _primary_of(target: Target, index: int) -> int | None:
    """None if the shard has only one replica, or there is no such shard."""
    from embedps.v1.coordinator_pb2 import GetClusterRequest

    with target.calls() as call:
        try:
            shards = call("GetCluster", GetClusterRequest()).shards
        except DataLoss as error:
            raise DataLoss(f"{error}. To restart a shard meanwhile, give --replica") from None
    roles = [replica.role for replica in shards[index].replicas] if index < len(shards) else []
    if roles and "primary" not in roles:
        raise Unavailable(f"shard {index} has no primary; name the one to restart with --replica")
    return roles.index("primary") if roles else None


@shard_app.command()
@with_target
def restart(
    target: Target,
    index: Index,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for a snapshot first.")] = False,
    wait: Wait = 600,
    yes: Yes = False,
    replica: Annotated[
        int | None,
        typer.Option(min=0, max=2**31, metavar="R", help="Which replica, from 0. Default: the primary."),
    ] = None,
) -> None:
    """Restart a shard's process, and wait until it serves again. Clients retry meanwhile."""
    from embedps.v1.admin_pb2 import RestartShardRequest

    replica = _primary_of(target, index) if replica is None else replica
    request = RestartShardRequest(index=index, replica=replica or 0, force=force)
    pid = _end_processes(target, "RestartShard", request, wait, yes).pid
    if replica is None:
        printer.result(f"shard {index} serves again, as process {pid}")
    else:
        state = _await_in_step(target, index, replica, pid, wait)
        printer.result(f"replica {replica} of shard {index} {state}, as process {pid}")


def _await_in_step(target: Target, index: int, replica: int, pid: int, wait: float) -> str:
    """Or restarting the next one could leave the shard with none."""
    from embedps.v1.coordinator_pb2 import GetClusterRequest

    deadline = time.monotonic() + wait
    with target.calls() as call:
        while time.monotonic() < deadline:
            try:
                replicas = call("GetCluster", GetClusterRequest()).shards[index].replicas
            except DataLoss:
                return "runs again"
            if not replicas or (replicas[replica].pid == pid and replicas[replica].role in IN_STEP):
                return "is in step again"
            time.sleep(0.05)
    raise Unavailable(f"replica {replica} of shard {index} runs again, but is not in step; see psctl status")


@shard_app.command()
@with_target
def promote(
    target: Target,
    index: Index,
    replica: Annotated[
        int | None,
        typer.Option(
            min=0, max=2**31, metavar="R", help="Which replica, from 0. Default: the most up to date."
        ),
    ] = None,
    yes: Yes = False,
) -> None:
    """Make a replica the primary. It asks first if that may lose acknowledged changes."""
    from embedps.v1.coordinator_pb2 import PromoteReplicaRequest

    request = PromoteReplicaRequest(shard=index, replica=replica)
    with target.calls() as call:
        try:
            reply = call("PromoteReplica", request)
        except InvalidArgument as refusal:
            printer.confirm(f"{refusal}. Go ahead?", yes)
            request.accept_loss = True
            reply = call("PromoteReplica", request)
    printer.result(f"replica {reply.replica} is the primary of shard {index}, in term {reply.term}")
