"""The documented placement rule in plain Python."""

MASK = 2**64 - 1


def mix64(value):
    bits = value & MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31


def unmix64(bits):
    """The int64 that mixes to these bits."""
    bits ^= bits >> 31 ^ bits >> 62
    bits = bits * pow(0x94D049BB133111EB, -1, 2**64) & MASK
    bits ^= bits >> 27 ^ bits >> 54
    bits = bits * pow(0xBF58476D1CE4E5B9, -1, 2**64) & MASK
    bits ^= bits >> 30 ^ bits >> 60
    return bits - 2**64 if bits >> 63 else bits


def owner(id_, shards, index_num=None):
    index = mix64(int(id_)) >> 32 if index_num is None else int(id_)
    size = (index_num or 2**32) // shards
    return min(index // size, shards - 1) if size else shards - 1


def ids_on(shard, shards, count):
    """The first `count` natural numbers that this shard owns."""
    return [id_ for id_ in range(64 + 4 * shards * count) if owner(id_, shards) == shard][:count]
