"""The catalog in memory, and the one way in which it changes."""

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Protocol

from embedps._core.errors import InvalidArgument, Unavailable
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import CoordinatorConfig, Durability
from embedps_server.coordinator.epochs import add_groups
from embedps_server.lineup import lineup_of, present_formation
from embedps_server.rpc.hosting import Unanswered


class CatalogStore(Protocol):
    """`CatalogFile` or `EtcdCatalog`."""

    name: str

    def load(self) -> Catalog | None: ...

    def write(self, catalog: Catalog) -> None:
        """In place of the one last loaded or written, and of no other. `Unanswered` if that is in doubt."""

    def reserve(self, catalog: Catalog) -> None:
        """Raise if there is no room for it."""

    def check_in_charge(self) -> None:
        """Raise `Unavailable` unless this coordinator may write now."""


def check_fits(
    catalog: Catalog | None, where: str, shards: int, replicas: int, durability: Durability
) -> None:
    """Raises if a cluster like this cannot go on from that catalog."""
    if catalog is None:
        return
    way = "take a checkpoint, start a cluster on a new data folder with that checkpoint folder, and restore"
    if catalog.moved_to:
        raise InvalidArgument(f"the catalog of {where} has moved: start it with --catalog {catalog.moved_to}")
    present, unscaled = present_formation(catalog), catalog.unscaled
    if shards not in (present.shards, unscaled.shards):
        raise InvalidArgument(
            f"{where} holds a cluster of {present.shards} shards, not {shards}. "
            f"To change the number, start it with {present.shards} and run psctl scale --shards {shards}."
        )
    may_rise = not (catalog.HasField("unscaled") or catalog.HasField("move"))
    known = (present.replicas, unscaled.replicas, lineup_of(catalog).present.replicas)
    if replicas not in known and not (may_rise and replicas > present.replicas):
        raise InvalidArgument(
            f"{where} holds a cluster with {present.replicas} replicas of each shard, not {replicas}. "
            f"To change that, start it with {present.replicas} and run psctl scale --replicas {replicas}."
        )
    if catalog.durable != (durability != "none"):
        had = '"journal" or "fsync"' if catalog.durable else '"none"'
        raise InvalidArgument(
            f'{where} holds a cluster with durability {had}, not "{durability}". To change that, {way}.'
        )


class Ledger:
    """Any thread may call it, and read `catalog`, which is replaced and never edited."""

    def __init__(self, config: CoordinatorConfig, store: CatalogStore) -> None:
        self._config, self.store = config, store
        self._lock, self._is_in_doubt = threading.Lock(), False
        self._listener: Callable[[Catalog], None] = lambda _catalog: None
        # None until the cluster is founded, or while its catalog is lost.
        self.catalog = store.load()
        where = store.name if config.etcd else str(config.folder.parent)
        shards, replicas = config.shard_count, config.replicas
        if self.catalog is not None and self.catalog.HasField("unscaled"):
            # A standby may have started before any number of scalings.
            _, shards, replicas = present_formation(self.catalog)
        check_fits(self.catalog, where, shards, replicas, config.durability)
        if self.catalog is not None and (prepared := self._prepared(self.catalog)) != self.catalog:
            self._write(prepared)

    def _prepared(self, catalog: Catalog) -> Catalog:
        """For this coordinator's settings, and its time in charge."""
        config, catalog = self._config, copy.deepcopy(catalog)
        catalog.tenure += config.etcd is not None
        if config.replicas > 1 and not catalog.HasField("unscaled"):
            catalog.replicas = config.replicas
            add_groups(catalog)
        return catalog

    def listen(self, listener: Callable[[Catalog], None]) -> None:
        """It is shown the catalog now and after each change, and must not wait."""
        with self._lock:
            self._listener = listener
            if self.catalog is not None:
                listener(self.catalog)

    def _write(self, catalog: Catalog) -> None:
        try:
            self.store.write(catalog)
        except Unanswered:
            self._is_in_doubt = True
            raise
        self.catalog = catalog
        try:
            self._listener(catalog)
        except Exception as error:
            # So that it is written, and shown to the listener, again.
            self._is_in_doubt = True
            raise Unanswered(f"the catalog is written, but not yet acted on: {error!r}") from error

    def _settle(self) -> None:
        if self._is_in_doubt:
            # Written again, so that the write in doubt cannot land later.
            if (stored := self.store.load()) is not None:
                self._write(stored)
            self._is_in_doubt = False

    def settle(self) -> None:
        """Make sure that `catalog` is the stored one, and this coordinator's to change."""
        self.store.check_in_charge()
        with self._lock:
            self._settle()

    def reserve(self, catalog: Catalog) -> None:
        with self._lock:
            self.store.reserve(catalog)

    def found(self, catalog: Catalog) -> Catalog:
        """Returns the one that there is then, which may be an earlier caller's."""
        with self._lock:
            self._settle()
            if self.catalog is None:
                self._write(self._prepared(catalog))
            assert self.catalog is not None
            return self.catalog

    def update(self, edit: Callable[[Catalog], None], must_store: bool = True) -> None:
        """`edit` gets a copy of the latest."""
        with self._lock:
            self._settle()
            if (catalog := copy.deepcopy(self.catalog)) is None:
                raise Unavailable("there is no catalog yet")
            edit(catalog)
            if catalog != self.catalog:
                with contextlib.suppress(*() if must_store else (OSError,)):
                    self._write(catalog)
                self.catalog = catalog
