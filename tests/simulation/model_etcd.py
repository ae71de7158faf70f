"""What the catalog uses of etcd's gateway. Requests are lost or land late, and replies are lost."""

import itertools

from greenlet import GreenletExit

from embedps._core.errors import Unavailable

NAME = "etcd"


class ModelEtcd:
    def __init__(self, network):
        self._network, self._scheduler = network, network.scheduler
        self.entries, self._revision = {}, 1
        # By id: when it ends, and its ttl.
        self._leases, self._ids = {}, itertools.count(1)

    def client(self, process):
        return _Client(self, self._network, process)

    def serve(self, path, request):
        now = self._scheduler.now
        self._leases = {id_: lease for id_, lease in self._leases.items() if lease[0] > now}
        for key, entry in list(self.entries.items()):
            if entry["lease"] and entry["lease"] not in self._leases:
                del self.entries[key]
        if path == "kv/range":
            return {"kvs": [self.entries[request["key"]]] if request["key"] in self.entries else []}
        if path == "kv/txn":
            return self._transact(request["compare"], request["success"][0]["request_put"])
        if path == "lease/grant":
            self._leases[id_ := next(self._ids)] = now + request["TTL"], request["TTL"]
            return {"ID": id_}
        if (lease := self._leases.pop(int(request["ID"]), None)) and path == "lease/keepalive":
            self._leases[int(request["ID"])] = now + lease[1], lease[1]
        return {}

    def _transact(self, conditions, put):
        for condition in conditions:
            field = {"MOD": "mod_revision", "LEASE": "lease"}[condition["target"]]
            if self.entries.get(condition["key"], {}).get(field, 0) != int(condition[field]):
                return {}
        self._revision += 1
        self.entries[put["key"]] = {
            "value": put["value"],
            "lease": int(put["lease"]),
            "mod_revision": self._revision,
        }
        return {"succeeded": True, "header": {"revision": self._revision}}


class _Client:
    """It takes no time, since its callers hold real locks."""

    def __init__(self, etcd, network, process):
        self._etcd, self._network, self._process = etcd, network, process

    def call(self, path, request):
        network, name, random = self._network, self._process.name, self._network.random
        if not self._process.is_alive:
            raise GreenletExit
        if network.is_cut(name, NAME) or random.random() < network.loss:
            raise Unavailable("etcd does not answer")
        if random.random() < network.lateness:
            network.scheduler.after(3 * random.random(), self._etcd.serve, path, request)
            raise Unavailable("etcd is late")
        reply = self._etcd.serve(path, request)
        if network.is_cut(NAME, name) or random.random() < network.loss:
            raise Unavailable("etcd's reply was lost")
        return reply
