"""Rules 2 to 4 and 7: whom a primary waits for, and what it asks the catalog to change."""

import enum
from collections.abc import Collection
from dataclasses import dataclass

from embedps.v1.replication_pb2 import Group
from embedps_server.replication.history import History
from embedps_server.replication.life import Member, in_step


@dataclass
class _Peer:
    # 0 until it has answered in this term.
    life: int = 0
    # Its log is known to be this primary's up to here.
    has: int = 0
    # The latest question that it has answered.
    answered: int = 0
    # If it is invited: the last record that may have been acknowledged without it.
    needs: int | None = None
    is_failing: bool = False


class Primary:
    """For one term. Not for several threads at once."""

    def __init__(self, group: Group, min_replicas: int, end: int) -> None:
        self._me, self.min_replicas = Member.from_message(group.primary), min_replicas
        self._peers = {replica: _Peer() for replica in range(group.replicas) if replica != self._me.replica}
        # The last record, and the last time that a read asked whether this term still holds.
        self.end, self.asked = end, 0
        self.version, self._in_step = group.version, in_step(group)
        # Whom the next version may have in step, whatever has been proposed since.
        self._proposed: frozenset[Member] = frozenset()
        self._update()

    def _update(self) -> None:
        peers = self._peers.items()
        invited = {Member(replica, peer.life) for replica, peer in peers if peer.needs is not None}
        self._awaited = sorted((self._in_step | self._proposed | invited) - {self._me})

    def confirms(self, index: int, question: int) -> bool:
        """Whether all who could be promoted have this record, and were in this term after that question."""
        for replica, life in self._awaited:
            peer = self._peers[replica]
            if peer.life != life or peer.has < index or peer.answered < question:
                return False
        return True

    @property
    def has_enough(self) -> bool:
        return len(self._in_step) >= self.min_replicas

    @property
    def all_have(self) -> int:
        """The last record that nobody who is waited for still needs."""
        peers = [(self._peers[replica], life) for replica, life in self._awaited]
        return min((peer.has for peer, life in peers if peer.life == life), default=self.end)

    def awaits(self, replica: int) -> bool:
        return Member(replica, self._peers[replica].life) in self._awaited

    def met(self, replica: int, life: int, has: int) -> None:
        """It has taken this term, so from now on only this primary changes its log."""
        self._peers[replica] = _Peer(life, has, is_failing=self._peers[replica].is_failing)
        self._update()

    def acknowledged(self, replica: int, has: int, question: int) -> None:
        peer = self._peers[replica]
        peer.has, peer.answered, peer.is_failing = has, question, False

    def invite(self, replica: int) -> None:
        """Wait for one that has nearly caught up, so that it cannot fall behind again."""
        if not self.awaits(replica):
            self._peers[replica].needs = self.end
            self._update()

    def lost(self, replica: int) -> None:
        peer = self._peers[replica]
        peer.is_failing, peer.needs = True, None
        self._update()

    def learn(self, group: Group) -> None:
        if group.version > self.version:
            self.version, self._in_step, self._proposed = group.version, in_step(group), frozenset()
            self._update()

    def propose(self, down: Collection[int]) -> list[Member]:
        """Who should be in step in the next version; nobody if this one is right."""
        wanted = {self._me}
        for member in self._in_step - wanted:
            peer = self._peers[member.replica]
            # The coordinator's word counts only until this primary has found out for itself.
            is_there = peer.life == member.life if peer.life else member.replica not in down
            if is_there and not peer.is_failing:
                wanted.add(member)
        for replica, peer in self._peers.items():
            if peer.needs is not None and peer.has >= peer.needs:
                wanted.add(Member(replica, peer.life))
        if wanted == self._in_step and not self._proposed:
            return []
        self._proposed |= wanted - self._in_step
        self._update()
        return sorted(wanted)


class Remedy(enum.Enum):
    RECORDS = enum.auto()
    CUT = enum.auto()
    SNAPSHOT = enum.auto()


def remedy_for(theirs: History, their_snapshot_end: int, ours: History, our_oldest: int) -> Remedy:
    """Rule 6: what a replica needs next. We can still send the records from `our_oldest` on."""
    shared = ours.shared_with(theirs)
    if not shared or shared + 1 < our_oldest:
        return Remedy.SNAPSHOT
    if shared == theirs.end:
        return Remedy.RECORDS
    # A record that is in a snapshot cannot be undone.
    return Remedy.CUT if shared >= their_snapshot_end else Remedy.SNAPSHOT
