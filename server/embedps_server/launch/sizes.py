"""A cluster's numbers of shards and of replicas."""

Size = tuple[int, int]


def describe_size(shards: int, replicas: int) -> str:
    return f"{shards} shard{'s' * (shards != 1)}" + f" of {replicas} replicas" * (replicas > 1)
