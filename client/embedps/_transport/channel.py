"""gRPC channels as embedps needs them."""

import os
from pathlib import Path

import grpc

from embedps._errors import InvalidArgument
from embedps._limits import MAX_MESSAGE_BYTES

Metadata = tuple[tuple[str, str], ...]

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
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A host that vanished sends no reset.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def open_channel(address: str, ca_file: str | os.PathLike[str] | None = None) -> grpc.Channel:
    if ca_file is None:
        return grpc.insecure_channel(address, _OPTIONS)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(read_pem(ca_file)), _OPTIONS)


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
