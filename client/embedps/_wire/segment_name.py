"""The name by which a client recognizes the shared memory that a shard has made for it."""


def segment_name(number: int) -> str:
    return f"embedps-{number:016x}"
