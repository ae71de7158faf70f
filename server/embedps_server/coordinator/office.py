"""Whether this process's coordinator is in charge. With a catalog in etcd, one of several is."""

import itertools
import logging
from typing import Protocol

from embedps._core.errors import Error, Unavailable
from embedps.v1.replication_pb2 import Group
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import CoordinatorConfig
from embedps_server.coordinator.catalog import CatalogFile
from embedps_server.coordinator.epochs import Addresses
from embedps_server.coordinator.etcd_catalog import Holder
from embedps_server.coordinator.ledger import CatalogStore
from embedps_server.coordinator.service import Coordinator, Surroundings
from embedps_server.lineup import present_formation
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Pause, Steps

_log = logging.getLogger("embedps")

_CAMPAIGN_SECONDS = 0.4
# For one that cannot use the catalog, so that another may.
_STAND_BACK_SECONDS = 3.0


class SharedCatalog(CatalogStore, Protocol):
    def campaign(self, address: str) -> Holder: ...

    def for_this_charge(self) -> CatalogStore: ...

    def resign(self) -> None: ...


def _is_ahead(first: Catalog, second: Catalog) -> bool:
    """In any respect."""
    if (ours := present_formation(first).epoch) != (theirs := present_formation(second).epoch):
        return ours > theirs
    groups = itertools.zip_longest(first.groups, second.groups, fillvalue=Group())
    is_ahead = any((one.term, one.version) > (other.term, other.version) for one, other in groups)
    return is_ahead or first.latest.revision > second.latest.revision


class Office:
    def __init__(self, config: CoordinatorConfig, shared: SharedCatalog | None, machine: Machine) -> None:
        self._config, self._shared, self._machine = config, shared, machine
        self._file, self._threads = CatalogFile(config.folder, machine), machine.threads.apart()
        self.surroundings = Surroundings(Addresses(config.epoch, config.shards))
        # Set while this one is in charge.
        self.coordinator: Coordinator | None = None
        self.holder = Holder("", 0)
        # Why it could not take charge.
        self.problem: Error | None = None
        self._is_stopping, self._is_stopped = False, shared is None
        if shared is None:
            self.coordinator = Coordinator(config, self._file, self.surroundings, machine)
            self.holder = Holder(config.address, 1)
        else:
            self._threads.start("campaign", self._campaign(shared))

    def _campaign(self, shared: SharedCatalog) -> Steps:
        surroundings = self.surroundings
        try:
            yield None
            while not self._is_stopping:
                seconds = _CAMPAIGN_SECONDS
                try:
                    self._take_turn(shared)
                    if surroundings.catalog_problem:
                        _log.info("%s answers again", shared.name)
                    surroundings.catalog_problem = ""
                except Unavailable as error:
                    if not surroundings.catalog_problem:
                        _log.error("no table can change and no shard can fail over: %s", error)
                    surroundings.catalog_problem = str(error)
                except Exception as error:
                    if str(error) != str(self.problem):
                        _log.error("cannot take charge: %s", error, exc_info=not isinstance(error, Error))
                    self.problem = error if isinstance(error, Error) else Error(repr(error))
                    self._step_down()
                    shared.resign()
                    seconds = _STAND_BACK_SECONDS
                yield Pause(lambda: self._is_stopping, seconds)
        finally:
            self._is_stopped = True

    def _take_turn(self, shared: SharedCatalog) -> None:
        holder = shared.campaign(self._config.address)
        if self.coordinator is not None and holder != self.holder:
            _log.warning("this coordinator was silent for too long; in charge is now %s", holder.address)
            self._step_down()
        self.holder = holder
        if self.coordinator is not None:
            if self.surroundings.catalog_problem:
                self.coordinator.ledger.settle()
        elif holder.charge:
            self._move_file_to(shared)
            self.coordinator = Coordinator(
                self._config, shared.for_this_charge(), self.surroundings, self._machine
            )
            _log.info("the coordinator at %s has taken charge of %s", holder.address, shared.name)
        self.problem = None

    def _move_file_to(self, shared: SharedCatalog) -> None:
        """A cluster that had its catalog in a file. That is marked, so that nobody goes on from it."""
        catalog = self._file.load()
        if catalog is None or catalog.moved_to:
            return
        if (there := shared.load()) is None:
            shared.write(catalog)
        elif there.latest.cluster != catalog.latest.cluster:
            raise Error(f"{shared.name} has the catalog of another cluster than {self._file.name}")
        elif _is_ahead(catalog, there):
            raise Error(f"{shared.name} has an older catalog than {self._file.name}: delete its keys there")
        catalog.moved_to = shared.name
        self._file.write(catalog)
        _log.info("moved the catalog to %s", shared.name)

    def _step_down(self) -> None:
        coordinator, self.coordinator = self.coordinator, None
        if coordinator is not None:
            coordinator.stop()

    def stop(self) -> None:
        self._is_stopping = True
        self._threads.wake()
        self._threads.wait(lambda: self._is_stopped)
        self._step_down()
        if self._shared is not None:
            self._shared.resign()
