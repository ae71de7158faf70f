"""psctl logs."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from embedps._core.errors import NotFound, Unavailable
from embedps_server.cli.options import AsJson
from embedps_server.cli.output import printer
from embedps_server.cli.output.log_records import print_records
from embedps_server.cli.target import Target, with_target
from embedps_server.launch import logs as log_files

_FOLLOW_S = 0.5


def _from_cluster(target: Target, sources: list[str], lines: int) -> Iterator[list[log_files.Record]]:
    from embedps.v1.admin_pb2 import ReadLogsRequest

    request = ReadLogsRequest(sources=sources, lines=lines)
    silent: set[str] = set()
    with target.calls() as call:
        for turn in itertools.count():
            try:
                entries = call("ReadLogs", request).logs
            except Unavailable as error:
                if turn == 0:
                    raise Unavailable(f"{error}. With --data-dir, logs are read from disk") from None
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
        raise NotFound(f"there are no logs in {folder}")
    if unknown := set(sources) - set(known):
        raise NotFound(f"there is no log {min(unknown)!r}; there are {', '.join(known)}")
    follower = log_files.Follower(folder, lines, sources)
    while True:
        yield follower.poll()


@with_target
def logs(
    target: Target,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE",
            help="Whose logs: node, coordinator, or a name like shard-0 or shard-0-replica-1. Default: all.",
        ),
    ] = None,
    lines: Annotated[
        int,
        typer.Option(
            "--lines", "-n", min=0, max=10_000, metavar="N", help="How many of each log's last lines."
        ),
    ] = 50,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    data_dir: Annotated[
        Path | None, typer.Option(help="Read the logs in this data folder. The cluster need not be running.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print the logs of the cluster's processes. They say what restarted, and why."""
    names = sources or []
    for records in _from_disk(data_dir, names, lines) if data_dir else _from_cluster(target, names, lines):
        print_records(records, as_json)
        if not follow:
            return
        time.sleep(_FOLLOW_S)
