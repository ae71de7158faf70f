"""psctl down."""

import contextlib
import time
from typing import Annotated, Any

import typer

from embedps._core.errors import InvalidArgument, Unavailable
from embedps_server.cli.options import RestartWait, Yes
from embedps_server.cli.output import printer
from embedps_server.cli.target import Target, with_target
from embedps_server.launch import logs as log_files
from embedps_server.launch.ray_node import keep_ray_quiet
from embedps_server.machine import addresses


def end_processes(target: Target, method: str, request: Any, wait: float, yes: bool) -> Any:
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
    wait: RestartWait = 600,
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
        reply = end_processes(target, "Shutdown", ShutdownRequest(), wait, yes)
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
