"""A file that exists while a server runs. One that is still there at the next start says what happened."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    pid: int
    # Ray's id for the node, which is new each time the node starts.
    node_id: str
    # Set by whoever ends the process on purpose.
    ended_because: str = ""


def write(folder: Path, name: str, run: Run) -> None:
    # A full disk must not keep a shard from serving what it has.
    with contextlib.suppress(OSError):
        (folder / f"{name}.running").write_text(json.dumps(asdict(run)))


def read(folder: Path, name: str) -> Run | None:
    try:
        return Run(**json.loads((folder / f"{name}.running").read_text()))
    except (OSError, ValueError, TypeError):
        return None


def remove(folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(folder / f"{name}.running")


def all_in(folder: Path) -> list[Run]:
    runs = (read(folder, file.stem) for file in folder.glob("*.running"))
    return [run for run in runs if run]


def why_it_ended(last: Run, node_id: str) -> str:
    if last.ended_because:
        return last.ended_because
    if last.node_id == node_id:
        return f"process {last.pid} died: it was killed, ran out of memory or crashed"
    return f"process {last.pid} ended with its node, which was killed"
