"""A client made of the generated stubs and what the .proto files say, and nothing else of embedps."""

import itertools
import uuid

import grpc
import numpy as np

from embedps.v1 import coordinator_pb2, coordinator_pb2_grpc, shard_pb2, shard_pb2_grpc, table_pb2

REQUESTS = {
    "Lookup": shard_pb2.LookupRequest,
    "Push": shard_pb2.PushRequest,
    "Put": shard_pb2.PutRequest,
    "Erase": shard_pb2.IdsRequest,
    "Contains": shard_pb2.IdsRequest,
    "Clear": shard_pb2.IdsRequest,
    "Export": shard_pb2.ExportRequest,
}


def id_lists(name, *lists):
    lengths = np.int32([len(each) for each in lists])
    return {f"{name}:lengths": lengths, f"{name}:values": np.int64([id_ for each in lists for id_ in each])}


def columns_of(reply, data=None):
    data = reply.data if data is None else data
    return {
        each.name: np.frombuffer(data, each.dtype, np.prod(each.shape), each.offset).reshape(each.shape)
        for each in reply.columns
    }


class BareShard:
    """One table, of SGD at rate 1 on rows of two ones, on one shard of the cluster."""

    def __init__(self, address, index=0, name="t", **spec):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            coordinator = coordinator_pb2_grpc.CoordinatorStub(channel)
            self.cluster = coordinator.GetCluster(coordinator_pb2.GetClusterRequest())
            spec = {
                "value_shape": [2],
                "capacity": 100,
                "optimizer": {"sgd": {"lr": 1}},
                "initializer": {"ones": {}},
                "key_dtype": "int64",
                "value_dtype": "float32",
                "admit_after": 1,
                "trainable": True,
            } | spec
            request = coordinator_pb2.CreateTableRequest(
                attempt={"id": uuid.uuid4().hex, "cluster": self.cluster.id},
                spec=table_pb2.TableSpec(name=name, **spec),
            )
            while not (operation := coordinator.CreateTable(request)).done:
                pass
        self.index, self.info = index, operation.tables[0]
        self.channel = grpc.insecure_channel(
            self.cluster.shards[index].address, [("grpc.enable_http_proxy", 0)]
        )
        self.stub = shard_pb2_grpc.ShardStub(self.channel)
        self.register()

    def register(self):
        self._session = self.stub.Register(shard_pb2.RegisterRequest(cluster=self.cluster.id)).session
        self._sequence = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def request(self, method, columns, **fields):
        call = shard_pb2.Call(
            cluster=self.cluster.id,
            epoch=self.cluster.epoch,
            shard=self.index,
            tables=[self.info.incarnation],
            revisions=[self.info.revision],
            ticket={"session": self._session, "sequence": next(self._sequence)},
        )
        data = b""
        for name, array in columns.items():
            call.columns.add(name=name, dtype=array.dtype.name, shape=array.shape, offset=len(data))
            data += array.tobytes() + bytes(-array.nbytes % 8)
        return REQUESTS[method](data=data, call=call, **fields)

    def lookup(self, ids):
        return self.request("Lookup", id_lists("ids", ids) | id_lists("reinit", []), training=[len(ids)])

    def push(self, ids, gradients, **fields):
        return self.request("Push", id_lists("ids", ids) | {"gradients": np.float32(gradients)}, **fields)

    def put(self, ids, values):
        return self.request("Put", id_lists("ids", ids) | {"values": np.float32(values)})

    def export(self, since=()):
        """The cursor, rows by id, and erased ids."""
        request, rows, erased = self.request("Export", {"since": np.int64(since)}), {}, []
        while request.scan.stage != shard_pb2.Scan.DONE:
            reply = self.stub.Export(request)
            page = columns_of(reply)
            rows |= dict(zip(page["ids"].tolist(), page["values"].tolist(), strict=True))
            erased += page["erased"].tolist()
            request.scan.CopyFrom(reply.scan)
        return list(request.scan.cursor), rows, erased

    def send_bytes(self, method, raw):
        return self.channel.unary_unary(f"/embedps.v1.Shard/{method}")(raw, timeout=30)
