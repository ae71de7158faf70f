"""A primary's term: what its calls and its shippers wait for."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from embedps._core.errors import Unavailable
from embedps.v1.replication_pb2 import PollReply, PollRequest
from embedps_server.log.frames import Frame
from embedps_server.machine.threads import Threads
from embedps_server.replication.primary import Primary
from embedps_server.rpc.hosting import Unanswered
from embedps_server.shard.lead import Lead

# The longest that one call waits for a replica that is catching up.
_PACE_SECONDS = 0.1


class TermLead(Lead):
    def __init__(self, order: PollRequest, end: int, threads: Threads) -> None:
        self.term, self.cluster, self.addresses = order.group.term, order.cluster, tuple(order.addresses)
        self.group = order.group
        # Guards the primary and the frames. Nobody waits or wakes while holding it.
        self._lock = threading.Lock()
        self.primary = Primary(order.group, order.min_replicas, end)
        # The last records, which some replica that is waited for still needs.
        self._frames: deque[Frame] = deque()
        # By replica that is catching up: how far the log may grow before calls wait for it.
        self._limits: dict[int, int] = {}
        self._calls, self.shippers = threads.apart(), threads.apart()

    def end(self) -> None:
        self.is_over = True
        self._calls.wake()
        self.shippers.wake()

    @contextmanager
    def updating(self) -> Iterator[Primary]:
        with self._lock:
            yield self.primary
            self._forget_frames()
        self._calls.wake()

    def _forget_frames(self) -> None:
        for _ in range(len(self._frames) - (self.primary.end - self.primary.all_have)):
            self._frames.popleft()

    def obey(self, order: PollRequest, reply: PollReply) -> None:
        with self.updating() as primary:
            if order.cluster and order.group.term == self.term:
                self.addresses, primary.min_replicas = tuple(order.addresses), order.min_replicas
                primary.learn(order.group)
                reply.proposal.extend(member.to_message() for member in primary.propose(order.down))
            reply.leads, reply.version = True, primary.version

    def appended(self, frame: Frame) -> None:
        with self._lock:
            self.primary.end += 1
            self._frames.append(frame)
            self._forget_frames()
        self.shippers.wake()

    def frames_from(self, first: int, most_bytes: int) -> list[Frame] | None:
        """None if they are no longer in memory."""
        frames = []
        with self._lock:
            if (skipped := len(self._frames) - (self.primary.end - first + 1)) < 0:
                return None
            for frame in itertools.islice(self._frames, skipped, None):
                if most_bytes <= 0:
                    break
                frames.append(frame)
                most_bytes -= frame.size
        return frames

    def limit(self, replica: int, end: int | None) -> None:
        with self.updating():
            limits = self._limits | {replica: end}
            self._limits = {each: limit for each, limit in limits.items() if limit is not None}

    def _is_within_limits(self) -> bool:
        return self.is_over or self.primary.end < min(self._limits.values(), default=self.primary.end + 1)

    def before_change(self) -> None:
        if self._limits:
            self._calls.wait(self._is_within_limits, _PACE_SECONDS)

    def check_enough(self) -> None:
        if not self.primary.has_enough:
            raise Unavailable(self._too_few())

    def _too_few(self) -> str:
        return f"changes wait until {self.primary.min_replicas} replicas are in step"

    def confirm(self, has_appended: bool, is_change: bool = False, patience: float = 10.0) -> None:
        primary, is_confirmed = self.primary, False
        with self._lock:
            # A receipt for the caller's own record says that the term held after the call came.
            primary.asked += not has_appended
            index, question = primary.end, 0 if has_appended else primary.asked
        if question:
            self.shippers.wake()

        def is_settled() -> bool:
            nonlocal is_confirmed
            with self._lock:
                is_confirmed = primary.confirms(index, question)
            return is_confirmed or self.is_over

        self._calls.wait(is_settled, patience)
        if not is_confirmed:
            raise Unanswered(
                "this replica is no longer the primary"
                if self.is_over
                else "a backup does not confirm the call"
            )
        if is_change and not primary.has_enough:
            raise Unanswered(self._too_few())
