"""A table behind a real shard and coordinator, whose operations can be made to fail at a chosen step."""

import errno
import inspect
import itertools
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import embedps
import embedps_server
from embedps._core.files import SyncFailed
from embedps.v1 import shard_pb2
from embedps_server.coordinator.edit import by_name
from embedps_server.rpc.hosting import Unanswered
from embedps_server.store.calls import Clear, Erase, Lookup, Push, Put
from tests.support.direct_cluster import DirectCluster, small_spec
from tests.support.stepped import Halted
from tests.support.store import Store
from tests.support.watched_disk import no_space

_SERVER = str(Path(embedps_server.__file__).parent)


class Failure:
    """Fails the step of this number, once. A step is a call of a server's function, or a change to the disk.

    A step that comes again from the same line, as in a loop, counts once.
    """

    def __init__(self, number):
        self._number, self._seen = number, set()
        self.where = None

    def _strikes(self, *place):
        if self.where is not None or place in self._seen:
            return False
        self._seen.add(place)
        if len(self._seen) > self._number:
            self.where = place
        return self.where is not None

    def _on_call(self, frame, _event, _argument):
        code, caller = frame.f_code, frame.f_back
        # A generator is entered again for each of its values, and to be closed.
        is_step = code.co_filename.startswith(_SERVER) and not code.co_flags & inspect.CO_GENERATOR
        if is_step and self._strikes(code.co_qualname, caller.f_code.co_qualname, caller.f_lineno):
            raise MemoryError(self.where)

    def _on_disk(self, operation):
        if self._strikes(operation, len(self._seen)):
            raise SyncFailed(errno.EIO, "Input/output error") if operation == "sync" else no_space()

    @contextmanager
    def armed(self, disk):
        disk.hook = self._on_disk
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(None)
            disk.hook = None


class FailingStore(Store):
    """Has the methods of `Store`. Each checks what its failure left, and repeats itself as a client would."""

    def __init__(self, folder, dim, capacity, **options):
        self._folder, self._numbers, self.name = folder, itertools.count(1), "t"
        self.cluster = DirectCluster(folder, "fsync", shards=1)
        # For the next operation.
        self.failure = None
        self.outcomes = set()
        spec = small_spec("t", value_shape=(dim,), capacity=capacity, index_num=None, seed=7, **options)
        self.change("create_table", spec=spec)
        self.cluster.register(0)

    def restart(self, snapshot=False):
        self.cluster.close(snapshot)
        self.cluster = DirectCluster(self._folder, "fsync", self.cluster.sessions, shards=1)
        self.cluster.transactions.commit_on_shards(0)

    @property
    def table(self):
        return self.cluster.shards[0].guarded.require().table(self._info.incarnation)

    @property
    def _info(self):
        return by_name(self.cluster.transactions.catalog.latest.tables, self.name)

    def logical_state(self):
        cluster = self.cluster
        cluster.shards[0].finish()
        state = cluster.shards[0].guarded.require()
        sessions = {id_: (each.floor, list(each.outcomes)) for id_, each in state.sessions.active.items()}
        saved = [manifest.version for manifest in cluster.manifests.all()]
        return cluster.tables(), state.revision, sorted(state.tables), sessions, saved

    def attempt(self, operation):
        failure, self.failure = self.failure, None
        if failure is None:
            return operation()
        before = self.logical_state()
        try:
            with failure.armed(self.cluster.machine.disk):
                return operation()
        except Halted:
            self.outcomes.add("halted")
            self.restart()
        except Unanswered:
            self.outcomes.add("unanswered")
        except (embedps.Error, MemoryError, OSError):
            if failure.where is None:
                raise
            self.outcomes.add("refused")
            assert self.logical_state() == before, failure.where
            if next(self._numbers) % 2:
                self.restart()
                assert self.logical_state() == before, failure.where
        return operation()

    def change(self, method, **fields):
        attempt = str(next(self._numbers))
        self.attempt(lambda: self.cluster.change(attempt, method, **fields))

    def _call(self, kind, request, lists, **columns):
        sequence, tables = next(self._numbers), [self.name] * max(len(lists), 1)
        if kind is not Clear:
            columns |= {"ids:lengths": list(map(len, lists)), "ids:values": list(itertools.chain(*lists))}
        return self.attempt(lambda: self.cluster.send(sequence, kind, 0, tables, request, columns))

    def _lookup(self, ids, reinit=()):
        columns = {"reinit:lengths": [len(reinit)], "reinit:values": reinit}
        return self._call(Lookup, shard_pb2.LookupRequest(training=[len(ids)]), [ids], **columns)

    def train(self, ids):
        columns, reply = self._lookup(ids)
        return self._shaped(columns["embeddings"]), columns["evicted:values"].tolist(), reply.fences[0]

    def reinitialize(self, ids):
        self._lookup([], ids)

    def put(self, ids, rows):
        return self._call(Put, shard_pb2.PutRequest(), [ids], values=np.ravel(rows))[0][
            "evicted:values"
        ].tolist()

    def push(self, *terms):
        lists, rows, fences = zip(*terms, strict=True)
        columns, _ = self._call(
            Push, shard_pb2.PushRequest(fences=fences), lists, gradients=np.concatenate(rows).ravel()
        )
        return columns["applied"][0], columns["stale"][0]

    def erase(self, ids):
        return self._call(Erase, shard_pb2.IdsRequest(), [ids])[0]["erased"][0]

    def clear(self):
        self._call(Clear, shard_pb2.IdsRequest(), [])

    def alter(self, **changes):
        self.change("alter_table", incarnation=self._info.incarnation, **changes)

    def clone(self, name):
        self.change("clone_tables", sources={name: self._info.incarnation})
