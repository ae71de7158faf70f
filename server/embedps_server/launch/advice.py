"""What the launcher has to tell the coordinator about a scaling or a move."""

from typing import TYPE_CHECKING, NamedTuple

from embedps._core.clock import Clock
from embedps._core.errors import Error, Unavailable
from embedps.v1.storage_pb2 import Move
from embedps_server.launch.site_map import SiteMap

if TYPE_CHECKING:
    from embedps_server.coordinator.server import CoordinatorServer

# A port may still be held by a process that is ending.
_FAILING_SECONDS = 10.0


class Advice(NamedTuple):
    # Why the new replicas of a scaling have not started.
    obstacle: str = ""
    # Why they never will.
    refusal: Error | None = None
    # A seat, and the identity of the node that it is to move to.
    new_move: tuple[int, str] | None = None
    # The move that is to end, as it was seen. It may have got further meanwhile.
    ends_move: Move | None = None


class Patience:
    """How long a new process may fail to start, before its scaling or move is given up."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since: float | None = None

    def has_run_out(self, problem: str) -> bool:
        now = self._clock.monotonic()
        self._since = (now if self._since is None else self._since) if problem else None
        return self._since is not None and now - self._since >= _FAILING_SECONDS

    def renew(self) -> None:
        self._since = None

    def advice(self, problem: str) -> Advice:
        return Advice(problem, Unavailable(problem) if self.has_run_out(problem) else None)


def advise(
    coordinator: "CoordinatorServer", port: int, site_map: SiteMap, advice: Advice, unstored: str
) -> None:
    """`unstored` is why the site map could not be stored. Nothing may be committed on its word then."""
    present, coming = site_map.present, site_map.coming
    coordinator.relocate(present.addresses(port), present.formation.epoch)
    coordinator.set_obstacle(unstored or advice.obstacle)
    if advice.refusal:
        coordinator.refuse_scaling(advice.refusal)
    if unstored:
        return
    if coming:
        coordinator.relocate(coming.addresses(port), coming.formation.epoch)
    if site_map.arrival:
        coordinator.relocate_arrival(site_map.arrival.place.address(port))
    if advice.ends_move:
        coordinator.end_move(advice.ends_move)
    elif advice.new_move:
        coordinator.begin_move(*advice.new_move)
