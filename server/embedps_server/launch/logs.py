"""One log file per process, in `<data_dir>/logs`: writing, and reading on from an offset."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Iterable
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any, NamedTuple

NODE = "node"
_FILE_BYTES = 10 << 20
_READ_BYTES = 256 << 10
_RECORD = re.compile(r"^(\d{4}-\S+Z) ([A-Z]+) (.*(?:\n .*)*)", re.MULTILINE)


class Record(NamedTuple):
    time: str
    source: str
    level: str
    message: str


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        # Indented, a line break in someone's text cannot pass for a record of its own.
        message = "\n    ".join(super().format(record).splitlines())
        return f"{second}.{int(record.msecs):03d}Z {record.levelname} {message}"


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def make_folder(folder: Path) -> None:
    """The logs' folder, and the data folder around it."""
    make_private(folder.parent)
    make_private(folder)


class _LogFile(RotatingFileHandler):
    """Made at the first record that the disk has room for. A full disk costs records and nothing else."""

    def _open(self) -> Any:
        make_folder(Path(self.baseFilename).parent)
        return super()._open()

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def log_to(folder: Path, source: str) -> None:
    """Send what this process logs as "embedps" to its file."""
    handler = _LogFile(
        folder / f"{source}.log",
        maxBytes=_FILE_BYTES,
        backupCount=1,
        encoding="utf-8",
        errors="backslashreplace",
        delay=True,
    )
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("embedps")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def copy_stderr(pipe: Iterable[str], folder: Path, source: str) -> None:
    """Append a child's stderr to its file. Writing there itself, the child would fail on a full disk."""
    for line in pipe:
        with contextlib.suppress(OSError):
            make_folder(folder)
            with stderr_file(folder, source).open("a", encoding="utf-8", errors="surrogateescape") as file:
                file.write(line)


def stderr_file(folder: Path, source: str) -> Path:
    return folder / f"{source}.stderr"


def sources_in(folder: Path) -> list[str]:
    return sorted(file.stem for file in folder.glob("*.log"))


def read(folder: Path, source: str, lines: int, offset: int | None) -> tuple[str, int]:
    """Whole lines from `offset` on, or else the last `lines`; and the offset after them."""
    with (folder / f"{source}.log").open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        # An offset past the end belongs to the file before a rotation.
        start = max(size - _READ_BYTES, 0) if offset is None else offset if offset <= size else 0
        file.seek(start)
        data = file.read(_READ_BYTES)
    if len(data) < _READ_BYTES or b"\n" in data:
        data = data[: data.rfind(b"\n") + 1]
    text = data.decode(errors="replace")
    if offset is None:
        text = "".join(text.splitlines(keepends=True)[-lines:]) if lines else ""
    return text, start + len(data)


def read_if_any(folder: Path, source: str, lines: int, offset: int | None) -> tuple[str, int]:
    with contextlib.suppress(FileNotFoundError):
        return read(folder, source, lines, offset)
    return "", 0


def parse(source: str, text: str) -> list[Record]:
    return [Record(moment, source, level, message) for moment, level, message in _RECORD.findall(text)]


class Follower:
    """Reads the logs of one folder: their last `lines` at first, then what is new."""

    def __init__(self, folder: Path, lines: int, sources: list[str] | None = None) -> None:
        self._folder = folder
        self._lines = lines
        self._sources = sources
        self._offsets: dict[str, int] = {}
        self._first_offset: int | None = None

    def poll(self) -> list[Record]:
        records = []
        for source in self._sources or sources_in(self._folder):
            offset = self._offsets.get(source, self._first_offset)
            try:
                text, self._offsets[source] = read(self._folder, source, self._lines, offset)
            except FileNotFoundError:
                continue  # It is being rotated.
            records += parse(source, text)
        self._first_offset = 0
        return sorted(records, key=lambda record: record.time)
