"""What a caller's token lets it do."""

import enum
import hmac
from typing import Any

from embedps._core.errors import PermissionDenied
from embedps._wire.channel import call_metadata
from embedps_server.config import Security, digest_of

# What the read token may call. Of the calls that carry rows, the shard refuses those that would change any.
_READS = {
    "embedps.v1.Coordinator": ("GetCluster", "ListTables", "GetTable", "ListCheckpoints"),
    "embedps.v1.Shard": (
        "Lookup",
        "LookupStream",
        "Contains",
        "Export",
        "Chunked",
        "Hottest",
        "OpenSegment",
        "OpenSocket",
        "GetStatus",
    ),
    "grpc.reflection.v1alpha.ServerReflection": ("ServerReflectionInfo",),
}
READ_PATHS = {f"/{service}/{method}" for service, methods in _READS.items() for method in methods}


class Access(enum.Enum):
    NONE = enum.auto()
    READ = enum.auto()
    ALL = enum.auto()


def access_of(metadata: Any, security: Security) -> Access:
    if not security.token:
        return Access.ALL
    given = dict(metadata).get("authorization", "")
    if hmac.compare_digest(given.encode(), call_metadata(security.token)[0][1].encode()):
        return Access.ALL
    is_bearer, digest = given.startswith("Bearer "), digest_of(given.removeprefix("Bearer "))
    return (
        Access.READ if is_bearer and hmac.compare_digest(digest, security.read_token_digest) else Access.NONE
    )


def denied() -> PermissionDenied:
    return PermissionDenied("this token may only read; to look rows up with it, connect with read_only=True")
