"""The checkpoints of a model's tables that a saved file names, and that last as long as it does."""

import contextlib
import re
import secrets
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import torch.distributed as dist
from torch import nn

from embedps._api.client import Client
from embedps._core.errors import Error, InvalidArgument, NotFound
from embedps.torch._base import table_modules
from embedps.torch._ranks import has_ranks

# In a saved file: {"checkpoints": {name: its tables' names}, "model": the model's state dict}
KEY = "embedps"
_NAME = re.compile(rb"rows-of-a-file-[0-9a-f]{24}")


class RowsCheckpoints:
    """`file` is always an absolute path or a URI."""

    def __init__(self, model: nn.Module, what: str) -> None:
        self._what = what
        # By cluster.
        self._tables: dict[Any, tuple[Client, set[str]]] = {}
        for module in table_modules(model, what):
            for table in module._tables():
                client = Client(table._connection)
                self._tables.setdefault(table._connection.cluster, (client, set()))[1].add(table.name)

    @contextlib.contextmanager
    def saving(self, file: str, replaced: set[str], model_state: Any) -> Iterator[dict[str, Any]]:
        """The block writes `file` with what it gets under `KEY`. `replaced` is what the old file named."""
        made: dict[str, list[str]] = {}
        try:
            for client, names in self._tables.values():
                name = f"rows-of-a-file-{secrets.token_hex(12)}"
                made[name] = client.checkpoint(name, names, {"file": file}).tables
            yield {"checkpoints": made, "model": model_state}
        except Exception:
            self.delete(file, set(made))
            raise
        self.delete(file, replaced)

    def delete(self, file: str, names: set[str]) -> None:
        """Only those made for this very path: the file may have been a copy of another."""
        try:
            for client, _ in self._tables.values() if names else ():
                for checkpoint in client.checkpoints():
                    if checkpoint.name in names and checkpoint.metadata.get("file") == file:
                        client.delete_checkpoint(checkpoint.name)
        except Error as error:
            warnings.warn(
                f"{self._what}: checkpoints {sorted(names)} may be left over: {error}", stacklevel=1
            )

    def restore(self, file: str, saved: Mapping[str, Any]) -> None:
        """With several ranks, a collective in which the first does the work."""
        on_first_rank(lambda: self._restore(file, saved["checkpoints"]))

    def _restore(self, file: str, checkpoints: Mapping[str, list[str]]) -> None:
        steps = []
        for client, names in self._tables.values():
            fitting = [name for name, tables in checkpoints.items() if names <= set(tables)]
            if not fitting:
                raise InvalidArgument(
                    f"{self._what}: expected {file} to have the tables {sorted(names)}, "
                    f"got {[table for tables in checkpoints.values() for table in tables]}"
                )
            if not (found := [each.name for each in client.checkpoints() if each.name in fitting]):
                raise NotFound(
                    f"{self._what}: the rows of {file} are in checkpoint {fitting[0]!r}, which the cluster "
                    f"at {client.address} does not have; it goes when the file that made it is replaced"
                )
            steps.append((client, found[0], names))
        for client, name, names in steps:
            if dropped := client.restore(name, names).dropped:
                warnings.warn(f"{self._what}: the shards had no room for {dropped:,} rows", stacklevel=1)


def on_first_rank(work: Callable[[], None]) -> None:
    """It starts once all ranks are here, and they all get its error."""
    if not has_ranks():
        return work()
    dist.barrier()
    failure: list[Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            work()
        except Exception as error:
            failure[0] = error
    dist.broadcast_object_list(failure, 0)
    if failure[0] is not None:
        raise failure[0]


def named_in(open_file: Callable[[], IO[bytes]]) -> set[str]:
    """The checkpoints that a file of `torch.save` names. It is neither unpickled nor read whole."""
    with (
        contextlib.suppress(FileNotFoundError, zipfile.BadZipFile),
        open_file() as file,
        zipfile.ZipFile(file) as archive,
    ):
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return {found.decode() for name in pickles for found in _NAME.findall(archive.read(name))}
    return set()
