"""The coordinator, serving."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from prometheus_client.core import Metric

from embedps._core.errors import Error, NotFound, Unavailable
from embedps.v1.storage_pb2 import Move
from embedps_server.config import FIRST_EPOCH, CoordinatorConfig, ShardAddress
from embedps_server.coordinator.etcd_catalog import EtcdCatalog
from embedps_server.coordinator.front import Front
from embedps_server.coordinator.moves import end_move
from embedps_server.coordinator.office import Office
from embedps_server.coordinator.service import Coordinator
from embedps_server.coordinator.signpost import signpost_service
from embedps_server.lineup import Lineup, lineup_of
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Host, Service
from embedps_server.rpc.metrics import gauge, serve_metrics


class CoordinatorServer:
    """Serves until `stop`. With a catalog in etcd, it may be a standby for any part of that time."""

    def __init__(
        self,
        config: CoordinatorConfig,
        extra_services: Sequence[Service] = (),
        machine: Machine | None = None,
    ) -> None:
        machine = machine or Machine()
        with ExitStack() as stack:
            stack.callback(machine.disk.close, machine.disk.lock_folder(config.folder))
            self._etcd = EtcdCatalog(config.etcd) if config.etcd else None
            self._office = Office(config, self._etcd, machine)
            stack.callback(self._office.stop)
            stack.callback(serve_metrics(config.listener, self.metrics))
            front = Front(self._office, config.security, machine)
            host = Host(config.listener, config.security)
            host.start([front.service(), *map(front.beside, extra_services)], [signpost_service()])
            stack.callback(host.stop)
            self._running = stack.pop_all()

    @property
    def charge(self) -> int:
        """0 for a standby. Otherwise a number that is new each time that it takes charge."""
        return self._office.holder.charge if self._office.coordinator else 0

    @property
    def in_charge(self) -> str:
        """The address of the coordinator that was last seen to be; empty if none was."""
        return self._office.holder.address

    @property
    def problem(self) -> Exception | None:
        """Why it cannot use the catalog in etcd, if waiting will not help."""
        return self._office.problem

    @property
    def standbys(self) -> Sequence[str]:
        return self._office.surroundings.standbys

    @standbys.setter
    def standbys(self, addresses: Sequence[str]) -> None:
        self._office.surroundings.standbys = addresses

    def read_placement(self) -> bytes:
        assert self._etcd is not None
        return self._etcd.read_placement()

    def write_placement(self, placement: bytes) -> None:
        assert self._etcd is not None
        self._etcd.write_placement(placement)

    def lineup(self) -> Lineup | None:
        """None unless it is in charge of a catalog."""
        coordinator = self._office.coordinator
        catalog = None if coordinator is None else coordinator.ledger.catalog
        return None if catalog is None else lineup_of(catalog)

    def relocate(self, addresses: Sequence[ShardAddress], epoch: int = FIRST_EPOCH) -> None:
        self._office.surroundings.addresses.update(epoch, addresses)
        self._notice_moves()

    def relocate_arrival(self, address: ShardAddress) -> None:
        """Where the second process of the seat that moves listens. Each move begins without one."""
        self._office.surroundings.addresses.arrival = address
        self._notice_moves()

    def _notice_moves(self) -> None:
        if coordinator := self._office.coordinator:
            coordinator.sets.notice_moves()

    def _in_charge(self) -> Coordinator:
        if (coordinator := self._office.coordinator) is None:
            raise Unavailable("this coordinator is not in charge")
        return coordinator

    def begin_move(self, seat: int, node: str) -> None:
        self._in_charge().begin_move(seat, node)

    def end_move(self, seen: Move) -> None:
        """Forget one that is done, or abandon one that is not, unless it is no longer as `seen`."""
        self._in_charge().ledger.update(lambda catalog: end_move(catalog, seen))

    def set_obstacle(self, text: str) -> None:
        """Why the processes that a scaling needs cannot start."""
        if coordinator := self._office.coordinator:
            coordinator.scaler.obstacle = text

    def refuse_scaling(self, error: Error) -> None:
        with suppress(NotFound):
            self._in_charge().scaler.cancel(error)

    def all_in_step(self) -> bool:
        coordinator = self._office.coordinator
        return coordinator is not None and coordinator.all_in_step()

    def is_whole(self) -> bool:
        """Whether, beyond that, every shard answers and has lost no rows. It asks them."""
        coordinator = self._office.coordinator
        if coordinator is None or not coordinator.all_in_step():
            return False
        return all(
            status is not None and not status.lost and not any(table.lost for table in status.tables)
            for status in coordinator.sets.statuses()
        )

    def can_do_without(self, seat: int) -> bool:
        """Whether it may begin again elsewhere, with an empty folder."""
        coordinator = self._office.coordinator
        return coordinator is not None and coordinator.can_do_without(seat)

    def life_in_step(self, seat: int) -> int | None:
        """0 if the seat has no replica in step, and None if the catalog cannot say."""
        coordinator = self._office.coordinator
        return None if coordinator is None else coordinator.life_in_step(seat)

    def cluster_id(self) -> int:
        """0 unless it is in charge of a catalog."""
        coordinator = self._office.coordinator
        catalog = None if coordinator is None else coordinator.ledger.catalog
        return 0 if catalog is None else catalog.latest.cluster

    def metrics(self) -> Iterator[Metric]:
        coordinator = self._office.coordinator
        yield gauge("coordinator_in_charge", "0 for a standby.", coordinator is not None)
        if coordinator is not None:
            yield from coordinator.metrics()

    def stop(self) -> None:
        self._running.close()
