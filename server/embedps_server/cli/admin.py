"""psctl down, logs, shard restart and health: commands about a cluster's processes."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ..cluster import addresses
from ..cluster import logs as log_files
from ..cluster.errors import ClusterError
from . import printer
from .options import AsJson, Yes
from .target import Target, with_target

shard_app = typer.Typer(help="Act on one shard.", no_args_is_help=True)

# Stopping and restarting take as long as a snapshot does.
Wait = Annotated[
    float, typer.Option(min=1, metavar="SECONDS", help="How long to wait for snapshots and recovery.")
]
_FOLLOW_S = 0.5


def _end_processes(target: Target, method: str, request: Any, wait: float, yes: bool) -> Any:
    """Make a call that would lose rows if durability is "none", asking first if it is."""
    import embedps
    from embedps.v1.admin_pb2 import ReadLogsRequest

    with target.admin() as call:
        # Within --timeout, so that a frozen coordinator does not hold us for all of --wait.
        call("ReadLogs", ReadLogsRequest(sources=[log_files.NODE]))
        try:
            return call(method, request, wait)
        except embedps.InvalidArgument as refusal:
            printer.confirm(f"{refusal}. Go ahead?", yes)
        request.discard_rows = True
        return call(method, request, wait)


@with_target
def down(target: Target, wait: Wait = 600, yes: Yes = False) -> None:
    """Stop this cluster, on all its nodes, and keep its data."""
    import psutil

    from embedps.v1.admin_pb2 import ShutdownRequest

    reply = _end_processes(target, "Shutdown", ShutdownRequest(), wait, yes)
    for index in reply.killed:
        printer.note(f"shard {index} did not answer, and was stopped without a snapshot")

    def still_there() -> bool:
        with contextlib.suppress(psutil.Error):
            last = psutil.Process(reply.last_pid)
            if reply.last_pid and abs(last.create_time() - reply.last_pid_started) < 1:
                return last.status() != psutil.STATUS_ZOMBIE
        return addresses.accepts_connections(target.address)

    deadline = time.monotonic() + target.timeout
    while still_there():
        if time.monotonic() > deadline:
            raise ClusterError("Unavailable", f"the shards have stopped, but {target.address} has not yet")
        time.sleep(0.05)
    printer.result(f"stopped the cluster at {target.address}")


@shard_app.command()
@with_target
def restart(
    target: Target,
    index: Annotated[int, typer.Argument(min=0, max=2**31, metavar="INDEX", help="The shard, from 0.")],
    force: Annotated[bool, typer.Option("--force", help="Do not wait for a snapshot first.")] = False,
    wait: Wait = 600,
    yes: Yes = False,
) -> None:
    """Restart a shard's process, and wait until it serves again. Clients retry meanwhile."""
    from embedps.v1.admin_pb2 import RestartShardRequest

    reply = _end_processes(target, "RestartShard", RestartShardRequest(index=index, force=force), wait, yes)
    printer.result(f"shard {index} serves again, as process {reply.pid}")


def print_records(records: Iterable[log_files.Record], as_json: bool = False) -> None:
    for record in records:
        if as_json:
            printer.print_json(record._asdict())
        else:
            printer.result(f"{record.time} {record.source:<11} {record.level:<7} {record.message}")


def _from_cluster(target: Target, sources: list[str], lines: int) -> Iterator[list[log_files.Record]]:
    import embedps
    from embedps.v1.admin_pb2 import ReadLogsRequest

    request = ReadLogsRequest(sources=sources, lines=lines)
    silent: set[str] = set()
    with target.admin() as call:
        for turn in itertools.count():
            try:
                entries = call("ReadLogs", request).logs
            except embedps.Unavailable as error:
                if turn == 0:
                    raise embedps.Unavailable(f"{error}. With --data-dir, logs are read from disk") from None
                entries = []
            records = []
            for entry in entries:
                if not entry.problem:
                    request.offsets[entry.source] = entry.offset
                    records += log_files.parse(entry.source, entry.text)
                    silent.discard(entry.source)
                elif entry.source not in silent:
                    printer.note(f"{entry.source}: {entry.problem}")
                    silent.add(entry.source)
            yield sorted(records, key=lambda record: record.time)


def _from_disk(data_dir: Path, sources: list[str], lines: int) -> Iterator[list[log_files.Record]]:
    folder = data_dir / "logs"
    known = log_files.sources_in(folder)
    if not known:
        raise ClusterError("NotFound", f"there are no logs in {folder}")
    if unknown := set(sources) - set(known):
        raise ClusterError("NotFound", f"there is no log {min(unknown)!r}; there are {', '.join(known)}")
    follower = log_files.Follower(folder, lines, sources)
    while True:
        yield follower.poll()


@with_target
def logs(
    target: Target,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="node, coordinator, shard-0... Default: all."),
    ] = None,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, max=10_000, help="Lines from each source.")
    ] = 50,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    data_dir: Annotated[
        Path | None, typer.Option(help="Read this node's files; the cluster need not be running.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print what the cluster's processes logged, including what restarted and why."""
    names = sources or []
    for records in _from_disk(data_dir, names, lines) if data_dir else _from_cluster(target, names, lines):
        print_records(records, as_json)
        if not follow:
            return
        time.sleep(_FOLLOW_S)
