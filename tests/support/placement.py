"""The documented placement rule, and the draws behind new rows, in plain Python."""

import itertools

MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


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


def draws(seed, id_):
    """Pairs in [0, 1) from SplitMix64."""
    stream = mix64(mix64(id_ + _GOLDEN) ^ seed)
    for n in itertools.count(1):
        bits = mix64(stream + n * _GOLDEN)
        yield (bits >> 40) / 2**24, (bits & 0xFFFFFF) / 2**24


def owner(id_, shards, index_num=None):
    index = mix64(int(id_)) >> 32 if index_num is None else int(id_)
    size = (index_num or 2**32) // shards
    return min(index // size, shards - 1) if size else shards - 1


def ids_on(shard, shards, count):
    """The first `count` natural numbers that this shard owns."""
    return [id_ for id_ in range(64 + 4 * shards * count) if owner(id_, shards) == shard][:count]
