"""An heir's way to its sources."""

from collections.abc import Generator
from typing import Any

import grpc

from embedps._core.errors import Unavailable
from embedps._core.jit import Bytes
from embedps._core.placement import Placement, overlap
from embedps._wire.channel import call_metadata
from embedps._wire.framing import unpack
from embedps._wire.grpc_errors import error_from
from embedps.v1.scaling_pb2 import BequeathRequest, Bequest, InheritRequest
from embedps_server.config import FIRST_EPOCH, ShardConfig
from embedps_server.machine.machine import Machine
from embedps_server.store.table_share import TableShare

# Work that yields between pages, and yields why it is held up. It goes on from there if it is asked again.
Copying = Generator[Unavailable | None, None, None]
_Asking = Generator[Unavailable | None, None, tuple[Bequest, Bytes]]


class Sources:
    def __init__(self, config: ShardConfig, machine: Machine) -> None:
        self._config, self._open_channel = config, machine.open_channel
        self._channels: dict[str, grpc.Channel] = {}
        # The coordinator's latest.
        self.order = InheritRequest()

    @property
    def count(self) -> int:
        return self.order.latest.shards

    def placement(self, share: TableShare) -> Placement:
        return Placement.of(share.spec.index_num, self.count)

    def of(self, share: TableShare) -> list[int]:
        """Those that may have ids of this table for the heir."""
        index_num, theirs = share.spec.index_num, self.placement(share)
        ours = share.placement.span(self._config.index, index_num)
        spans = [theirs.span(source, index_num) for source in range(self.count)]
        return [n for n, span in enumerate(spans) if overlap(span, ours)]

    def ask(self, source: int, part: Any, **fields: Any) -> _Asking:
        while True:
            yield None
            order, latest = self.order, self.order.latest
            request = BequeathRequest(
                cluster=latest.cluster,
                epoch=latest.epoch or FIRST_EPOCH,
                shard=source,
                revision=latest.revision,
                retirement=order.retirement if order.is_final else 0,
                heir=self._config.index,
                heirs=self._config.shards,
                part=part,
                **fields,
            )
            try:
                return unpack(Bequest, self._send(order.sources[source], request))
            except Unavailable as error:
                yield error.with_traceback(None)

    def _send(self, address: str, request: BequeathRequest) -> bytes:
        where, security = f"shard {request.shard} at {address or 'no address yet'}", self._config.security
        if not address:
            raise Unavailable(where)
        if address not in self._channels:
            self._channels[address] = self._open_channel(address, security.trusted)
        call: Any = self._channels[address].unary_unary("/embedps.v1.Succession/Bequeath")
        try:
            return call(request.SerializeToString(), self.order.timeout, call_metadata(security.token))
        except grpc.RpcError as failure:
            self._channels.pop(address).close()
            raise error_from(failure, where) from None

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()
