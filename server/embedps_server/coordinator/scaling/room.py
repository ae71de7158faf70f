"""Whether new replicas will have the memory and the disk for their rows."""

from collections import Counter
from collections.abc import Mapping, Sequence

from embedps._core.errors import CapacityExceeded, DataLoss, Error
from embedps._core.placement import Placement, overlap
from embedps._core.spec import spec_from_message
from embedps.v1.shard_pb2 import ShardStatus

# A journal or a snapshot of the rows, and the room that is held for the next snapshot.
_DISK_PER_BYTE = 2


def check_whole(sources: Sequence[ShardStatus]) -> None:
    for source in sources:
        for table in source.tables:
            if table.lost:
                name = table.info.spec.name
                raise DataLoss(f"shard {source.index} has lost table {name!r}: restore it or drop it first")
        if source.write_error:
            raise Error(f"shard {source.index} cannot write, so mend that first: {source.write_error}")
        if source.lost:
            raise DataLoss(f"shard {source.index} has lost its rows: restore the tables or drop them first")


def bytes_by_shard(sources: Sequence[ShardStatus], shards: int) -> list[int]:
    """An estimate, which takes each source's ids to be spread evenly."""
    sizes = [0.0] * shards
    for source in sources:
        for table in filter(lambda each: each.rows, source.tables):
            spec = spec_from_message(table.info.spec)
            theirs = Placement.of(spec.index_num, len(sources)).span(source.index, spec.index_num)
            placement = Placement.of(spec.index_num, shards)
            for shard in range(shards):
                common = overlap(placement.span(shard, spec.index_num), theirs)
                sizes[shard] += table.rows * spec.row_bytes * common / (theirs.stop - theirs.start)
    return list(map(int, sizes))


def check_room(sizes: Sequence[int], new: Mapping[int, ShardStatus], durable: bool) -> None:
    """`new` is by seat. What a replica has already taken, before a restart of the coordinator, is no need."""
    needs: Counter[str] = Counter()
    for status in new.values():
        if (size := sizes[status.index]) > status.memory_budget:
            raise CapacityExceeded(
                f"shard {status.index} would hold about {size:,} bytes, and its memory budget on "
                f"{status.node or 'its node'} is {status.memory_budget:,}"
            )
        needs[status.node] += 0 if status.revision else size
    for status in new.values():
        need, node = needs[status.node], status.node or "their node"
        for what, wanted, free in (
            ("memory", need, status.free_memory),
            ("disk", need * _DISK_PER_BYTE * durable, status.free_disk),
        ):
            if wanted > free:
                raise CapacityExceeded(
                    f"the new replicas need about {wanted:,} bytes of {what} on {node}, beside those that "
                    f"run there now, and {free:,} are free"
                )
