"""Rule 1 on a replica: whose orders it takes."""

from embedps._core.errors import Unavailable
from embedps.v1.replication_pb2 import Group, Shipment


class Promise:
    """The latest term that a process has heard of. Not for several threads at once."""

    def __init__(self, process: int, term: int) -> None:
        self.process, self.term = process, term
        # Of the last shipment in that term.
        self._serial = 0
        self._last_led = term

    def hear(self, term: int) -> None:
        if term > self.term:
            self.term, self._serial = term, 0

    def admit(self, shipment: Shipment) -> None:
        """Raise for one of an older term, and for one that is late or repeated."""
        self.hear(shipment.term)
        self.check_term(shipment.term)
        if shipment.process not in (0, self.process):
            raise Unavailable("the replica has restarted")
        if shipment.serial <= self._serial:
            raise Unavailable("a later shipment has come first")
        self._serial = shipment.serial

    def check_term(self, term: int) -> None:
        if term < self.term:
            raise Unavailable(f"term {term} is over: the replica has heard of term {self.term}")

    def may_lead(self, group: Group, life: int) -> bool:
        """Only the very process that was elected, and once: no index is ever written twice in one term."""
        is_named = (group.process, group.primary.life) == (self.process, life)
        return is_named and group.term == self.term > self._last_led

    def led(self, term: int) -> None:
        self._last_led = term
