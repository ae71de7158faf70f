"""Scaling in-process servers as any stub would, one question at a time."""

import uuid
from functools import partial

import embedps
from embedps.v1.coordinator_pb2 import Attempt
from tests.replication.groups import ask


class Scaling:
    def __init__(self, servers, timeout=60, **counts):
        self._servers, self._counts = servers, counts
        self._ask = partial(ask, servers.address, token=servers.coordinator_config.security.token)
        cluster = self._ask("GetCluster", follows_scaling=True).id
        self._attempt = Attempt(id=uuid.uuid4().hex, timeout=timeout, cluster=cluster)

    def ask(self):
        return self._ask("Scale", attempt=self._attempt, **self._counts)

    def finish(self):
        while True:
            try:
                if (operation := self.ask()).done:
                    self._servers.follow()
                    return operation
            except embedps.Unavailable:
                pass


def scale(servers, **counts):
    return Scaling(servers, **counts).finish()
