"""gRPC channels as embedps needs them."""

import os
from pathlib import Path
from typing import Any

import grpc

from embedps._core.clock import Clock
from embedps._core.errors import InvalidArgument
from embedps._core.limits import MAX_MESSAGE_BYTES
from embedps._wire.grpc_errors import is_refusal

Metadata = tuple[tuple[str, str], ...]

_RENEW_SECONDS = 2.0
# The limit on messages leaves room for what describes their data.
MESSAGE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES + (1 << 20)),
    ("grpc.max_metadata_size", 64 << 10),
]
_OPTIONS = [
    *MESSAGE_OPTIONS,
    # Rows go straight to the cluster, whatever http_proxy says.
    ("grpc.enable_http_proxy", 0),
    # We retry by ourselves, and gRPC would keep a copy of each request to do it too.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),
    # A restarted shard is back within seconds.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, how long connecting may take. An address that was given up never answers.
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A host that vanished sends no reset, nor does a NAT that has dropped an idle connection.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def open_channel(address: str, ca_file: str | os.PathLike[str] | None = None) -> grpc.Channel:
    if ca_file is None:
        return grpc.insecure_channel(address, _OPTIONS)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(read_pem(ca_file)), _OPTIONS)


class Renewal:
    """Says when a channel that cannot connect should make way for a new one.

    The name of a container that is replaced is gone for a while. gRPC then waits ever longer between
    lookups, up to two minutes, and has no option for that.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock, self._last = clock, clock.monotonic()

    def is_due(self, failure: Any) -> bool:
        now = self._clock.monotonic()
        if (
            now < self._last + _RENEW_SECONDS
            or failure.code() != grpc.StatusCode.UNAVAILABLE
            or is_refusal(failure)
        ):
            return False
        self._last = now
        return True


def read_pem(path: str | os.PathLike[str]) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {os.fspath(path)!r}: {error.strerror}") from error
    if b"-----BEGIN" not in content:
        raise InvalidArgument(f"{os.fspath(path)!r}: expected a PEM file")
    return content


def call_metadata(token: str | None) -> Metadata:
    if not token:
        return ()
    if not (isinstance(token, str) and token.isascii() and token.isprintable()):
        raise InvalidArgument("token: expected printable ASCII text")
    return (("authorization", f"Bearer {token}"),)
