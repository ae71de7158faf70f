"""psctl shard."""

import time
from typing import Annotated

import typer

from embedps._core.errors import DataLoss, InvalidArgument, Unavailable
from embedps_server.cli.commands.down import end_processes
from embedps_server.cli.groups import command_group
from embedps_server.cli.options import RestartWait, Yes
from embedps_server.cli.output import printer
from embedps_server.cli.output.problems import IN_STEP
from embedps_server.cli.target import Target, with_target

app = command_group("Restart one replica of a shard, or make it the primary.")

Index = Annotated[int, typer.Argument(min=0, max=2**31, metavar="INDEX", help="The shard's number, from 0.")]


def _primary_of(target: Target, index: int) -> int | None:
    """None if the shard has only one replica, or there is no such shard."""
    try:
        shards = target.get_cluster().shards
    except DataLoss as error:
        raise DataLoss(f"{error}. To restart a shard meanwhile, give --replica") from None
    roles = [replica.role for replica in shards[index].replicas] if index < len(shards) else []
    if roles and "primary" not in roles:
        raise Unavailable(f"shard {index} has no primary; name the one to restart with --replica")
    return roles.index("primary") if roles else None


@app.command()
@with_target
def restart(
    target: Target,
    index: Index,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for a snapshot first.")] = False,
    wait: RestartWait = 600,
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
    pid = end_processes(target, "RestartShard", request, wait, yes).pid
    if replica is None:
        printer.result(f"shard {index} serves again, as process {pid}")
    else:
        state = _await_in_step(target, index, replica, pid, wait)
        printer.result(f"replica {replica} of shard {index} {state}, as process {pid}")


def _await_in_step(target: Target, index: int, replica: int, pid: int, wait: float) -> str:
    """Returns what became of it. Restarting the next one any sooner could leave the shard with none."""
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline:
        try:
            replicas = target.get_cluster().shards[index].replicas
            if not replicas or (replicas[replica].pid == pid and replicas[replica].role in IN_STEP):
                return "is in step again"
        except DataLoss:
            return "runs again"
        except IndexError:
            raise Unavailable(f"a scaling has removed replica {replica} of shard {index}") from None
        time.sleep(0.05)
    raise Unavailable(f"replica {replica} of shard {index} runs again, but is not in step; see psctl status")


@app.command()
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
