"""How an heir's primary changes its state: check and reserve, append, then apply."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from embedps._core.errors import Unavailable
from embedps._core.jit import Bytes
from embedps.v1.scaling_pb2 import Inheritance
from embedps_server.log.frames import NO_DATA
from embedps_server.log.kinds import INHERIT
from embedps_server.shard.shard import Shard
from embedps_server.store.state import ShardState
from embedps_server.store.succession import bequest, columns
from embedps_server.store.succession.columns import Columns, Types
from embedps_server.store.succession.inheriting import Inheriting
from embedps_server.store.table import Table


class HeirLog:
    """For one term, since another primary may cut its records. Nobody else changes the state meanwhile."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._guarded = shard, shard.guarded
        self._lead = shard.guarded.require_lead()

    @property
    def state(self) -> ShardState:
        """Not kept, so that one which is replaced can go."""
        if self.is_over or (state := self._guarded.state) is None:
            raise Unavailable("this replica is no longer the primary")
        return state

    @property
    def is_over(self) -> bool:
        return self._lead.is_over or self._guarded.lead is not self._lead

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._guarded.locked():
            self._guarded.check_open()
            if self.is_over:
                raise Unavailable("this replica is no longer the primary")
            yield

    def write(self, record: Inheritance, data: Bytes = NO_DATA) -> None:
        shard, state = self._shard, self.state
        shard.wait_for_disk(len(data))
        self._lead.before_change()
        with self.locked():
            step = Inheriting(state, record, data, partial(shard.room.claim, state, len(data)))
            shard.storage.append(INHERIT, record, data)
            try:
                step.apply()
                shard.storage.after_record(state)
                shard.expiry.restart_time()
            except Exception as error:
                self._guarded.halt_after(error)
        self._lead.confirm(has_appended=True)

    def write_columns(
        self, step: Inheritance.Step.ValueType, table: Table, types: Types, values: Columns
    ) -> Iterator[None]:
        """A page to a record."""
        for start in range(0, len(values["id"]), bequest.IDS_PER_PAGE):
            page = columns.picked(values, np.s_[start : start + bequest.IDS_PER_PAGE])
            record = Inheritance(step=step, table=table.info.incarnation, count=len(page["id"]))
            self.write(record, np.concatenate(columns.as_pieces(types, page)))
            yield None

    def flush(self) -> None:
        self._shard.storage.flush()
        self._lead.confirm(has_appended=False)
