"""A catalog change, as a step of the state machine. Serving and recovery both run it."""

from collections.abc import Mapping

from embedps.v1.control_pb2 import Change
from embedps.v1.shard_pb2 import TableStatus
from embedps_server.store.alteration import Alteration
from embedps_server.store.arrays import MAX_SLOTS, with_fewer_slots
from embedps_server.store.capture import Capture, Piece
from embedps_server.store.loading import Loader
from embedps_server.store.state import ShardState
from embedps_server.store.table import Table
from embedps_server.store.table_share import TableShare


class CatalogChange:
    """The constructor reserves address space, and changes nothing. Calls may go on before `apply`.

    If it clones tables, `apply` only fixes their instant. Calls go on again while the clones are filled,
    and the change shows at `complete`.
    """

    def __init__(
        self, state: ShardState, change: Change, restored: Mapping[int, Table], most_slots: int = MAX_SLOTS
    ) -> None:
        self.state, self.change, self.restored = state, change, restored
        self._new = dict(restored)
        self._lost: dict[int, TableStatus] = {}
        self._alterations: dict[int, Alteration] = {}
        # For each clone, its source and what fills it.
        self._clones: list[tuple[int, Loader]] = []
        for info in change.tables:
            key = info.incarnation
            source = change.copies.get(key, key)
            if key in restored:
                continue
            if key in change.unreadable:
                self._lost[key] = TableStatus(info=info, lost=change.unreadable[key])
            elif source in state.lost:
                self._lost[key] = TableStatus(info=info, lost=state.lost[source].lost)
            elif key in state.tables and info.revision == state.tables[key].info.revision:
                continue
            elif key in state.tables:
                self._alterations[key] = Alteration(
                    state.table(key), TableShare(info, state.home, most_slots)
                )
            elif info.revision != change.revision:
                state.table(key)  # Raises: it is from an earlier change, and should be here.
            else:
                self._new[key] = Table(TableShare(info, state.home, most_slots))
                if source != key:
                    self._clones.append((source, Loader(self._new[key], exact=False)))

    @classmethod
    def decided(cls, state: ShardState, change: Change, restored: Mapping[int, Table]) -> "CatalogChange":
        """One that is in the catalog or the journal, and so must make do with the address space."""
        least = max((len(state.tables.get(source, ())) for source in change.copies.values()), default=0)
        return with_fewer_slots(lambda most_slots: cls(state, change, restored, most_slots), least)

    def growth(self) -> int:
        """What it needs beside the present tables."""
        table = self.state.table
        restored = sum(each.bytes for each in self.restored.values())
        clones = sum(table(source).bytes for source, _ in self._clones)
        return restored + clones + sum(each.growth(table(key)) for key, each in self._alterations.items())

    @property
    def sources(self) -> list[Table]:
        """The tables to capture, for `fill`."""
        return [self.state.table(source) for source, _ in self._clones]

    def apply(self, capture: Capture) -> None:
        """`capture` is of `sources`, at this instant."""
        for key, alteration in self._alterations.items():
            alteration.apply(self.state.table(key))
        for header, (_, loader) in zip(capture.headers, self._clones, strict=True):
            loader.begin(header)

    def fill(self, piece: Piece) -> None:
        """This and `finish_clones` touch nothing that calls do, and need no lock."""
        for chunk in piece.chunks():
            self._clones[chunk.table][1].add(chunk)

    def finish_clones(self) -> None:
        for _, loader in self._clones:
            loader.finish()

    def apply_at_once(self) -> None:
        capture = Capture(self.sources)
        self.apply(capture)
        for piece in iter(capture.next_piece, None):
            self.fill(piece)
        self.finish_clones()
        self.complete()

    def complete(self) -> None:
        state, change = self.state, self.change
        tables = state.tables | self._new
        keys = [info.incarnation for info in change.tables if info.incarnation not in self._lost]
        state.tables, state.lost = {key: tables[key] for key in keys}, self._lost
        state.note_change(change)
