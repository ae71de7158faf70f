"""How a node's reports reach the coordinator in charge, which with etcd may be any."""

import queue
from collections.abc import Iterable, Sequence
from typing import Any

import grpc

from embedps._core.clock import Clock
from embedps._core.errors import Error, Unauthenticated, Unavailable
from embedps._wire.channel import Renewal, call_metadata, open_channel
from embedps._wire.grpc_errors import error_from
from embedps.v1.nodes_pb2 import NodeOrders, NodeReport
from embedps.v1.nodes_pb2_grpc import HeadStub

_REPORT_TIMEOUT = 2.0


class _Link:
    def __init__(self, address: str) -> None:
        self.address, self.channel = address, open_channel(address)
        self._renewal = Renewal(Clock())

    def outcome(self, call: Any) -> NodeOrders | Error:
        if (failure := call.exception()) is None:
            orders: NodeOrders = call.result()
            return orders
        assert isinstance(failure, grpc.RpcError)
        if self._renewal.is_due(failure):
            self.channel.close()
            self.channel = open_channel(self.address)
        error = error_from(failure, f"the head at {self.address}")
        if isinstance(error, Unauthenticated):
            return Unauthenticated(f"the head at {self.address} has another join token")
        return error


class Heads:
    def __init__(self, named: Sequence[str], learned: Iterable[str], join_token: str) -> None:
        self._named, self._metadata = named, call_metadata(join_token)
        # The join ports of the other coordinators, as last heard.
        self.learned = list(learned)
        self._in_charge: str | None = None
        self._links: dict[str, _Link] = {}

    def send(self, report: NodeReport, own: Sequence[str]) -> NodeOrders:
        """To the one in charge or, while that is unknown or in doubt, to all at once.

        The node's `own` standby learns from etcd who is in charge, even if every other that it knew is gone.
        """
        addresses = [self._in_charge] if self._in_charge else {*self._named, *self.learned, *own}
        for address in set(self._links).difference(addresses):
            self._links.pop(address).channel.close()
        done = queue.SimpleQueue[tuple[_Link, Any]]()
        # A call that nothing refers to is cancelled.
        calls = [self._begin(address, report, done) for address in addresses]
        self._in_charge = None
        best: NodeOrders | Error = Unavailable("no coordinator is in charge")
        for _ in calls:
            link, call = done.get()
            outcome = link.outcome(call)
            if isinstance(outcome, Error):
                if isinstance(best, Unavailable):
                    best = outcome
            elif outcome.from_standby:
                self.learned += [each for each in outcome.coordinators if each not in self.learned]
            elif outcome.in_doubt:
                best = outcome
            else:
                self._in_charge, best = link.address, outcome
                self._learn(outcome.coordinators)
                break
        if isinstance(best, Error):
            raise best
        return best

    def _learn(self, coordinators: Sequence[str]) -> None:
        # One that has just taken charge has yet to hear from the standbys.
        if len(coordinators) == 1:
            self.learned = sorted({*self.learned, *coordinators})
        else:
            self.learned = sorted(coordinators)

    def _begin(self, address: str, report: NodeReport, done: "queue.SimpleQueue[tuple[_Link, Any]]") -> Any:
        link = self._links[address] = self._links.get(address) or _Link(address)
        call = HeadStub(link.channel).Report.future(report, _REPORT_TIMEOUT, self._metadata)
        call.add_done_callback(lambda call: done.put((link, call)))
        return call
