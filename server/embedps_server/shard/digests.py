"""The digests that a replica is taking of its state, beside the calls."""

from contextlib import ExitStack

from embedps.v1.control_pb2 import DigestReply
from embedps_server.machine.threads import Steps, Threads
from embedps_server.shard.captures import Captures
from embedps_server.store.capture import Abandoned, Capture
from embedps_server.store.digest import Digest
from embedps_server.store.state import ShardState

_REMEMBERED, _MOST_AT_ONCE = 32, 2


class Digests:
    def __init__(self, captures: Captures, threads: Threads) -> None:
        self._captures, self._threads = captures, threads
        # By id, oldest first. Replaced, never edited, so that reading needs no lock.
        self._replies: dict[int, DigestReply] = {}

    def get(self, id_: int) -> DigestReply | None:
        return self._replies.get(id_)

    def _note(self, id_: int, reply: DigestReply) -> None:
        """Under the lock."""
        self._replies = dict([*(self._replies | {id_: reply}).items()][-_REMEMBERED:])

    def begin(self, id_: int, index: int, state: ShardState) -> None:
        """Under the lock, with a state that has the records up to `index` in it."""
        if sum(not (each.digest or each.problem) for each in self._replies.values()) >= _MOST_AT_ONCE:
            return self._note(id_, DigestReply(index=index, problem="other digests are under way"))
        cleanup = ExitStack()
        capture = self._captures.begin(list(state.tables.values()), cleanup)
        self._note(id_, DigestReply(index=index))
        self._threads.start("digest", self._work(id_, index, state.copy(), capture, cleanup))

    def _work(self, id_: int, index: int, state: ShardState, capture: Capture, cleanup: ExitStack) -> Steps:
        yield None
        try:
            with cleanup:
                digest = Digest(state, capture.headers)
                for piece in self._captures.pieces(capture):
                    digest.add(piece)
                    with self._captures.timed_lock():
                        self._note(id_, DigestReply(index=index, progress=digest.bytes_read))
                    yield None
            reply = DigestReply(index=index, progress=digest.bytes_read, digest=digest.finish())
        except (Abandoned, MemoryError) as error:
            reply = DigestReply(index=index, problem=str(error) or "memory ran out")
        with self._captures.timed_lock():
            self._note(id_, reply)
