"""Reads stored files by docs/formats.md alone, without the server's code."""

import math
import struct
from collections import defaultdict
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as xxh3

from embedps.v1.storage_pb2 import ChunkHeader, Manifest, TableHeader

MESSAGE, CHUNK = 19, 20


def seal(header, offset):
    return header + struct.pack("<Q", xxh3(header, offset))


def frames(path, file_type, number, version=2):
    """Each frame's (kind, message, data)."""
    raw, offset = Path(path).read_bytes(), 32
    assert raw[:offset] == seal(b"embedps\n" + file_type + struct.pack("<IQ", version, number), 0)
    while offset < len(raw):
        kind, message_size, data_size, checksum = struct.unpack_from("<IIQQ", raw, offset)
        assert raw[offset : offset + 32] == seal(raw[offset : offset + 24], offset)
        middle = offset + 32 + message_size
        message, data = raw[offset + 32 : middle], raw[middle : middle + data_size]
        assert xxh3(data, xxh3(message)) == checksum
        offset = middle + data_size
        yield kind, message, data


def journal_records(path):
    """Each record's (kind, message, data), in a journal of version 2, as far as its mark says."""
    raw, number = Path(path).read_bytes(), int(Path(path).name.rpartition("-")[2])
    assert raw[32:112] == 2 * seal(raw[32:64], number)
    (written, _, _, seed), offset = struct.unpack_from("<QQQQ", raw, 32), 112
    while offset < written:
        kind, message_size, data_size, checksum, next_seed = struct.unpack_from("<IIQQQ", raw, offset)
        assert raw[offset : offset + 32] == seal(raw[offset : offset + 24], seed)
        middle = offset + 32 + message_size
        message, data = raw[offset + 32 : middle], raw[middle : middle + data_size]
        assert xxh3(data, xxh3(message)) == checksum
        offset, seed = middle + data_size, next_seed
        yield kind, message, data


def write_as_version_1(journal):
    raw = seal(journal.read_bytes()[:12] + struct.pack("<I", 1) + journal.read_bytes()[16:24], 0)
    for kind, message, data in journal_records(journal):
        header = struct.pack("<IIQQ", kind, len(message), len(data), xxh3(data, xxh3(message)))
        raw += seal(header, len(raw)) + message + data
    journal.write_bytes(raw)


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
    """The one table in `frames`, as lists. Rows are ordered from least to most recently used."""
    kind, message, _ = next(source)
    assert kind == MESSAGE
    header = TableHeader.FromString(message)

    raw = defaultdict(bytes)
    for kind, message, data in source:
        assert kind == CHUNK
        raw[ChunkHeader.FromString(message).column] += data

    def column(name, dtype, *shape):
        return np.frombuffer(raw.pop(name, b""), dtype).reshape(shape)

    spec = header.info.spec
    rows, width = header.rows, math.prod(spec.value_shape)
    order = np.argsort(column("recency", "<i4", rows))
    seen = np.argsort(column("waiting_recency", "<i4", header.waiting))
    state_width = _state_width(spec.optimizer, width)
    table = {
        "ids": column("id", "<i8", rows)[order].tolist(),
        "born": column("born", "<i8", rows)[order].tolist(),
        "changed": column("changed", "<i8", rows)[order].tolist(),
        # As integers, so that equal means equal bits.
        "values": column("values", "<u2" if spec.narrow_dtype else "<u4", rows, width)[order].tolist(),
        "state": column("state", "<u4", rows, state_width)[order].tolist(),
        "waiting": column("waiting_id", "<i8", header.waiting)[seen].tolist(),
        "counts": column("waiting_count", "<i8", header.waiting)[seen].tolist(),
        "erased": column("erased", "<i8", header.erasures_kept).tolist(),
    }
    table |= {name: column(name, "<i8", rows)[order].tolist() for name in ("score", "age") if name in raw}
    assert not raw
    return table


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
