"""gRPC's channels, over a network that loses, delays and repeats messages."""

import grpc
from grpc import StatusCode

from embedps_server.rpc.hosting import behavior_of
from tests.simulation.scheduler import Signal


class Network:
    def __init__(self, scheduler):
        self.scheduler, self.random = scheduler, scheduler.random
        # Of each message.
        self.loss = self.lateness = self.repetition = 0.0
        # By sender and receiver, until when nothing gets through.
        self.cut_until = {}
        # By address: a process and its methods.
        self._servers = {}
        # Those whose machine does not even refuse a connection.
        self.dark = set()
        self._serving = {}
        self.messages = 0

    def listen(self, process, services):
        self._servers[process.name] = (
            process,
            {
                f"/{descriptor.full_name}/{method.name}": behavior_of(method, getattr(servicer, method.name))
                for descriptor, servicer in services
                for method in descriptor.methods
            },
        )

    def opener(self, process):
        return lambda address, _trusted: _Channel(self, process, address)

    def is_cut(self, sender, receiver):
        return self.cut_until.get((sender, receiver), 0) > self.scheduler.now

    def _carry(self, sender, receiver, call, deliver, *arguments):
        """A message that is lost breaks its connection, sooner or later."""
        self.messages += 1
        random = self.random
        if self.is_cut(sender, receiver) or receiver in self.dark or random.random() < self.loss:
            self.scheduler.after(
                random.choice([0.01, 0.5, 8.0]), call.fail, StatusCode.UNAVAILABLE, "connection lost"
            )
        else:
            self.scheduler.after(self._delay(), deliver, *arguments)

    def _delay(self):
        return self.random.random() * (3.0 if self.random.random() < self.lateness else 0.002)

    def send(self, sender, address, path, raw, metadata, call):
        self._carry(sender, address, call, self._serve, sender, address, path, raw, metadata, call)
        if self.random.random() < self.repetition and not self.is_cut(sender, address):
            self.scheduler.after(
                self.random.random() * 3, self._serve, sender, address, path, raw, metadata, _Call(None)
            )

    def _serve(self, sender, address, path, raw, metadata, call):
        process, methods = self._servers.get(address, (None, None))
        if process is None or not process.is_alive:
            return self._carry(address, sender, call, call.fail, StatusCode.UNAVAILABLE, "connection refused")

        def answer():
            outcome = call.fail, StatusCode.UNAVAILABLE, "connection reset"
            try:
                outcome = call.succeed, methods[path](raw, _Context(metadata))
            except _Aborted as aborted:
                outcome = call.fail, *aborted.args
            finally:
                if not process.is_alive:
                    outcome = call.fail, StatusCode.UNAVAILABLE, "connection reset"
                self._carry(address, sender, call, *outcome)

        process.spawn(answer)
        # A process that is killed before the task begins says nothing, and keepalives find that out.
        if call.has_no_deadline:
            self.scheduler.after(
                8.0, lambda: process.is_alive or call.fail(StatusCode.UNAVAILABLE, "no keepalive")
            )


class _Aborted(BaseException):
    pass


class _Context:
    def __init__(self, metadata):
        self._metadata, self._trailers = metadata or (), ()

    def invocation_metadata(self):
        return self._metadata

    def peer(self):
        return "simulated:1"

    def time_remaining(self):
        return 3.0

    def set_trailing_metadata(self, trailers):
        self._trailers = trailers

    def abort(self, code, details):
        raise _Aborted(code, details, self._trailers)


class _Call(grpc.RpcError):
    """A future, and its own error, as gRPC's is."""

    has_no_deadline = False

    def __init__(self, process, parse=None):
        self._ended, self._parse, self._callbacks = process and Signal(process), parse, []
        self._reply = self._status = None

    def succeed(self, reply):
        if self._status is None:
            self._reply = reply
            self.fail(StatusCode.OK, "")

    def fail(self, code, details, trailers=()):
        if self._status is None and self._ended:
            self._status = code, details, trailers
            self._ended.wake()
            while self._callbacks:
                self._callbacks.pop()(self)

    def cancel(self):
        self.fail(StatusCode.CANCELLED, "cancelled")

    def add_done_callback(self, callback):
        self._callbacks.append(callback) if self._status is None else callback(self)

    def exception(self):
        self._ended.wait(lambda: self._status)
        return None if self.code() == StatusCode.OK else self

    def result(self):
        if self.exception():
            raise self
        return self._parse(self._reply) if self._parse else self._reply

    def code(self):
        return self._status[0]

    def details(self):
        return self._status[1]

    def trailing_metadata(self):
        return self._status[2]


class _Method:
    def __init__(self, channel, path, serialize, parse):
        self._channel, self._path, self._serialize, self._parse = channel, path, serialize, parse

    def future(self, request, timeout=None, metadata=None):
        raw = self._serialize(request) if self._serialize else request
        return self._channel.begin(self._path, raw, timeout, metadata, self._parse)

    def __call__(self, request, timeout=None, metadata=None):
        return self.future(request, timeout, metadata).result()


class _Channel:
    def __init__(self, network, process, address):
        self._network, self._process, self._address = network, process, address
        self._calls, self._is_closed = {}, False

    def unary_unary(self, path, request_serializer=None, response_deserializer=None, **_):
        return _Method(self, path, request_serializer, response_deserializer)

    def stream_stream(self, *_, **__):
        return None

    def begin(self, path, raw, timeout, metadata, parse):
        if self._is_closed:
            raise ValueError("Cannot invoke RPC on closed channel!")
        call = _Call(self._process, parse)
        call.has_no_deadline = timeout is None
        self._calls[call] = None
        call.add_done_callback(self._calls.pop)
        if timeout is not None:
            self._network.scheduler.after(
                timeout, call.fail, StatusCode.DEADLINE_EXCEEDED, "deadline exceeded"
            )
        if self._process.is_alive:
            self._network.send(self._process.name, self._address, path, raw, metadata, call)
        return call

    def close(self):
        self._is_closed = True
        for call in list(self._calls):
            call.cancel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
