"""A single call between a coordinator and a node."""

from collections.abc import Callable
from typing import Any

import grpc

from embedps._wire.channel import call_metadata, open_channel
from embedps._wire.grpc_errors import error_from


def call_once(
    stub: Callable[[grpc.Channel], Any],
    address: str,
    method: str,
    request: object,
    join_token: str,
    timeout: float | None,
) -> Any:
    with open_channel(address) as channel:
        try:
            return getattr(stub(channel), method)(request, timeout, call_metadata(join_token))
        except grpc.RpcError as failure:
            raise error_from(failure, f"the node at {address}") from None
