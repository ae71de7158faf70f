"""Reads stored files by docs/formats.md alone, without the server's code."""

import math
import struct
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as xxh3

from embedps.v1.storage_pb2 import Manifest, TableHeader

MESSAGE, CHUNK = 19, 20


def seal(header, offset):
    return header + struct.pack("<Q", xxh3(header, offset))


def frames(path, file_type, number):
    """Each frame's (kind, message, data)."""
    raw, offset = Path(path).read_bytes(), 32
    assert raw[:offset] == seal(b"embedps\n" + file_type + struct.pack("<IQ", 1, number), 0)
    while offset < len(raw):
        kind, message_size, data_size, checksum = struct.unpack_from("<IIQQ", raw, offset)
        assert raw[offset : offset + 32] == seal(raw[offset : offset + 24], offset)
        middle = offset + 32 + message_size
        message, data = raw[offset + 32 : middle], raw[middle : middle + data_size]
        assert xxh3(data, xxh3(message)) == checksum
        offset = middle + data_size
        yield kind, message, data


def _state_width(optimizer, width):
    return {
        "sgd": width if optimizer.sgd.momentum else 0,
        "adagrad": width,
        "rowwise_adagrad": 1,
        "adam": 2 * width + 1,
        "adamw": 2 * width + 1,
        "ftrl": 2 * width,
    }[optimizer.WhichOneof("kind")]


def read_table(source):
    """The next table in `frames`, as lists. Rows are ordered from least to most recently used."""
    kind, message, _ = next(source)
    assert kind == MESSAGE
    header = TableHeader.FromString(message)

    def column(dtype, *shape):
        raw = b""
        while len(raw) < math.prod(shape) * np.dtype(dtype).itemsize:
            kind, _, data = next(source)
            assert kind == CHUNK
            raw += data
        return np.frombuffer(raw, dtype).reshape(shape)

    rows, width = header.rows, math.prod(header.info.spec.value_shape)
    ids, order = column("<i8", rows), np.argsort(column("<i4", rows))
    return {
        "ids": ids[order].tolist(),
        "born": column("<i8", rows)[order].tolist(),
        "changed": column("<i8", rows)[order].tolist(),
        # As integers, so that equal means equal bits.
        "values": column("<u4", rows, width)[order].tolist(),
        "state": column("<u4", rows, _state_width(header.info.spec.optimizer, width))[order].tolist(),
        "waiting": column("<i8", header.waiting).tolist(),
        "counts": column("<i8", header.waiting).tolist(),
        "erased": column("<i8", header.erasures_kept).tolist(),
    }


def read_checkpoint(folder):
    """By table name, a list of what `read_table` gives for each shard."""
    ((_, message, _),) = frames(Path(folder, "embedps-manifest"), b"MNFT", 0)
    manifest = Manifest.FromString(message)
    parts = Path(folder, f"parts-{manifest.version:016x}")
    return {
        spec.name: [
            read_table(frames(parts / f"table-{position}-shard-{shard}", b"PART", manifest.version))
            for shard in range(manifest.info.shards)
        ]
        for position, spec in enumerate(manifest.info.tables)
    }


def contents(client, checkpoint_dir):
    """All that a cluster's tables hold, by way of a checkpoint."""
    client.checkpoint("contents", overwrite=True)
    return read_checkpoint(Path(checkpoint_dir, "contents"))


def flip_byte(path, offset, mask=1):
    raw = bytearray(path.read_bytes())
    raw[offset] ^= mask
    path.write_bytes(raw)


def set_version(path, version):
    raw = path.read_bytes()
    path.write_bytes(seal(raw[:12] + struct.pack("<I", version) + raw[16:24], 0) + raw[32:])
