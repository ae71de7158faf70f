"""Requests that no client of ours would send get a clear status and change nothing."""
# Each lambda is called before its loop goes on.
# ruff: noqa: B023

import random

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from embedps.v1 import shard_pb2
from tests.support.bare import BareShard, id_lists
from tests.support.placement import ids_on

A, B, C = ids_on(0, 2, 3)
(ELSEWHERE,) = ids_on(1, 2, 1)
ROWS = [[1, 2], [3, 4]]


def state_of(shard):
    """The cursor shows the table's clock, and the status its counters."""
    return shard.export(), shard.stub.GetStatus(shard_pb2.GetStatusRequest()).tables


def refused(shard, send, message, code=StatusCode.INVALID_ARGUMENT):
    before = state_of(shard)
    with pytest.raises(grpc.RpcError) as refusal:
        send()
    assert (refusal.value.code(), message in refusal.value.details()) == (code, True), refusal.value.details()
    assert "embedps-error" in dict(refusal.value.trailing_metadata())
    assert state_of(shard) == before


def good_requests(shard, ids=(A, B)):
    rows = np.ones((len(ids), 2))
    return {
        "Lookup": shard.lookup(ids),
        "Push": shard.push(ids, rows),
        "Put": shard.put(ids, rows),
        "Erase": shard.request("Erase", id_lists("ids", ids)),
        "Contains": shard.request("Contains", id_lists("ids", ids)),
    }


def edited(message, edits):
    """`edits` maps paths such as "call.columns.1.shape" to values."""
    for path, value in edits.items():
        *steps, name = path.split(".")
        part = message
        for step in steps:
            part = part[int(step)] if step.isdecimal() else getattr(part, step)
        part.ClearField(name)
        part.MergeFrom(type(part)(**{name: value}))
    return message


@pytest.fixture(autouse=True)
def _some_rows(shard):
    shard.stub.Put(shard.put([A, C], ROWS))


def test_wrong_ids(shard):
    for ids, message in [([A, B, A], f"got {A} twice"), ([A, ELSEWHERE], "belongs to another")]:
        for method, request in good_requests(shard, ids).items():
            refused(shard, lambda: getattr(shard.stub, method)(request), message)
        lookup = shard.request("Lookup", id_lists("ids", [B]) | id_lists("reinit", ids), training=[1])
        refused(shard, lambda: shard.stub.Lookup(lookup), "reinit")


def test_ids_outside_the_tables_range(servers):
    with BareShard(servers.address, name="dense", index_num=10) as dense:
        refused(dense, lambda: dense.stub.Lookup(dense.lookup([1, -1])), "from 0 to 9, got -1")


@pytest.mark.parametrize(
    ("edits", "message", "code"),
    [
        ({"data": b""}, "bytes of data", None),
        ({"call": {}}, "tables", None),
        ({"call.columns": []}, "expected the columns", None),
        ({"call.columns.1.name": "keys"}, "ids:values", None),
        ({"call.columns.1.dtype": "float64"}, "ids:values: expected int64", None),
        ({"call.columns.1.shape": []}, "ids:values", None),
        ({"call.columns.1.shape": [1]}, "ids:lengths", None),
        ({"call.columns.1.shape": [-1]}, "ids:values", None),
        ({"call.columns.1.shape": [2, 1]}, "ids:values", None),
        ({"call.columns.1.shape": [2**61]}, "bytes of data", None),
        ({"call.columns.1.offset": 4}, "multiple of 8", None),
        ({"call.columns.1.offset": 2**64 - 8}, "bytes of data", None),
        ({"call.columns.0.shape": [0]}, "ids:lengths", None),
        ({"call.shard": 1}, "expected shard 0", None),
        ({"call.epoch": 9}, "epoch", None),
        ({"call.revisions": []}, "revisions", None),
        ({"call.tables": [1] * 20_000}, "tables", None),
        ({"call.cluster": 1}, "cluster", StatusCode.NOT_FOUND),
        ({"call.tables": [999]}, "999", StatusCode.NOT_FOUND),
        ({"call.revisions": [0]}, "revision", StatusCode.FAILED_PRECONDITION),
        ({"call.shared": {"segment": 1}}, "segment", StatusCode.UNAVAILABLE),
    ],
    ids=lambda value: repr(value)[:50] if isinstance(value, dict) else "",
)
def test_a_malformed_call(shard, edits, message, code):
    for method, request in good_requests(shard).items():
        raw = edited(request, edits).SerializeToString()
        refused(shard, lambda: shard.send_bytes(method, raw), message, code or StatusCode.INVALID_ARGUMENT)


def test_wrong_rows_and_options(shard):
    table = shard.info.incarnation
    for method, request, message in [
        ("Push", shard.push([A, C], [[1, 1]]), "one row per id"),
        ("Push", shard.push([A, C], np.ones((1, 4))), "gradients: expected float32 of shape ('n', 2)"),
        ("Push", shard.push([A, C], [[1, 1], [1, np.nan]]), "finite"),
        ("Push", shard.push([A, C], ROWS, fences=[1, 1]), "fences"),
        ("Push", shard.push([A, C], ROWS, fences=[2**64 - 1]), "fences"),
        ("Push", shard.push([A, C], ROWS, learning_rates={table: np.nan}), "lr"),
        ("Push", shard.push([A, C], ROWS, learning_rates={table + 1: 1}), "learning_rates"),
        ("Push", edited(shard.push([A, C], ROWS), {"call.ticket": {}}), "ticket"),
        ("Put", shard.put([A, B], [[1, 1], [np.inf, 1]]), "finite"),
        ("Put", shard.request("Put", id_lists("ids", [A]) | {"values": np.float16([[1, 1]])}), "float32"),
        ("Lookup", edited(shard.lookup([B]), {"training": [2]}), "training"),
        ("Lookup", edited(shard.lookup([B]), {"row_dtype": "int8"}), "int8"),
        ("Export", shard.request("Export", {"since": np.int64([1, 2, 3])}), "two numbers"),
        ("Export", shard.request("Export", {"since": np.int64([])}, scan={"position": 1}), "two numbers"),
    ]:
        refused(shard, lambda: getattr(shard.stub, method)(request), message)


def test_more_than_the_shard_holds_or_a_message_carries(servers, shard):
    many = shard.lookup(ids_on(0, 2, 51))
    refused(shard, lambda: shard.stub.Lookup(many), "holds 50", StatusCode.RESOURCE_EXHAUSTED)
    with BareShard(servers.address, name="wide", value_shape=[65_536], capacity=10**6) as wide:
        refused(wide, lambda: wide.stub.Lookup(wide.lookup(ids_on(0, 2, 100))), "use Chunked")
        raw = wide.lookup(ids_on(0, 2, 5000)).SerializeToString()
        chunk = shard_pb2.Chunk(data=raw, method="Lookup", size=len(raw))
        refused(wide, lambda: list(wide.stub.Chunked(iter([chunk]))), "over the limit")


def test_chunks_that_do_not_add_up(shard):
    raw = shard.lookup([B]).SerializeToString()
    for chunks, message in [
        ([], "method"),
        ([{"method": "Register", "size": len(raw), "data": raw}], "method"),
        ([{"method": "Lookup", "size": 2**63, "data": raw}], "over the limit"),
        ([{"method": "Lookup", "size": len(raw) + 1, "data": raw}], "fewer"),
        ([{"method": "Lookup", "size": len(raw), "data": raw}, {"data": b"x"}], "more"),
    ]:
        stream = (shard_pb2.Chunk(**each) for each in chunks)
        refused(shard, lambda: list(shard.stub.Chunked(stream)), message)


def test_every_truncation(shard):
    before, raw = state_of(shard), shard.put([A, B], ROWS).SerializeToString()
    for length in range(len(raw)):
        with pytest.raises(grpc.RpcError) as refusal:
            shard.send_bytes("Put", raw[:length])
        assert refusal.value.code() == StatusCode.INVALID_ARGUMENT
    assert state_of(shard) == before


def leaves(message):
    """(message, field) for every number, here and in the messages inside."""
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is None:
            if field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                yield message, field
        elif field.name == "columns":
            yield from (leaf for column in value for leaf in leaves(column))
        elif field.has_presence and message.HasField(field.name):
            yield from leaves(value)


def mutated(request, chance):
    """Either a number at an edge of its range, or damage to the bytes."""
    if chance.random() < 0.5:
        message, field = chance.choice(list(leaves(request)))
        bits = {field.CPPTYPE_UINT64: 64, field.CPPTYPE_INT64: 63, field.CPPTYPE_BOOL: 1}.get(
            field.cpp_type, 31
        )
        edges = [0, 1, 2, 3, 8, 2**31, 2**32, 2**63, 2**bits - 1]
        values = [edge % 2**bits for edge in chance.choices(edges, k=chance.randint(0, 3))]
        value = values if hasattr(getattr(message, field.name), "extend") else sum(values[:1])
        edited(message, {field.name: bool(value) if bits == 1 else value})
        return request.SerializeToString()
    raw = bytearray(request.SerializeToString())
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(raw))
        raw[at : at + chance.choice([0, 1, 1, 1, 1])] = chance.choice(
            [chance.randbytes(1), b"\xff", b"\0", b""]
        )
    return bytes(raw)


def test_mutated_requests_never_reach_an_internal_error_and_what_was_accepted_replays(servers, shard):
    chance, accepted, before = random.Random(0), 0, state_of(shard)
    for _ in range(700):
        export = shard.request("Export", {"since": np.int64(before[0][0])})
        going_on = shard.request("Export", {"since": np.int64([1, 0])})
        going_on.scan.CopyFrom(shard.stub.Export(going_on).scan)
        method, request = chance.choice(
            [*good_requests(shard).items(), ("Export", export), ("Export", going_on)]
        )
        try:
            shard.send_bytes(method, mutated(request, chance))
            accepted, before, code = accepted + 1, state_of(shard), StatusCode.OK
        except grpc.RpcError as refusal:
            code = refusal.code()
        assert code not in (StatusCode.INTERNAL, StatusCode.UNKNOWN, StatusCode.DEADLINE_EXCEEDED)
        assert repr(state_of(shard)) == repr(before)
        if code == StatusCode.ABORTED or request.call.ticket.lowest_pending:
            shard.register()
    assert 50 < accepted < 500
    servers.restart_shard(0)
    with BareShard(servers.address) as again:
        assert repr(again.export()) == repr(before[0])
