"""The stated limits, enforced by clients and again by servers."""

from embedps._core.errors import InvalidArgument

MAX_CALL_BYTES = 1 << 30
# Larger requests and replies travel in chunks, over gRPC.
MAX_MESSAGE_BYTES = 16 << 20
MAX_SOCKET_MESSAGE_BYTES = 64 << 20
CHUNK_BYTES = 2 << 20
MAX_ROW_WIDTH = 65_536
MAX_HOTTEST = 1_000_000
MAX_ROW_AXES = 8
MAX_TABLES = 1024
MAX_SHARDS, MAX_REPLICAS = 1024, 5
# Lists of ids in one request: one per table, or per term of a sum of gradients.
MAX_LISTS_PER_CALL = 16_384
MAX_NAME_BYTES = 128
MAX_METADATA_BYTES = 64 << 10


def check_call_size(size: int, what: str) -> None:
    if size > MAX_CALL_BYTES:
        raise InvalidArgument(
            f"{what}: {size:,} bytes is over the limit of {MAX_CALL_BYTES:,} for one call; split it"
        )


def export_page_bytes(shards: int) -> int:
    """A client holds one page from every shard. The widest row fits the smallest page."""
    return max(min(3 << 20, (24 << 20) // shards), 512 << 10)
