"""A gRPC server with our rules: TLS, error statuses, health and reflection."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from embedps._core.errors import CapacityExceeded, Error, InvalidArgument, Unavailable
from embedps._wire.channel import MESSAGE_OPTIONS, read_pem
from embedps._wire.framing import parse
from embedps._wire.grpc_errors import trailers_of
from embedps_server.config import Listener, Security
from embedps_server.machine.addresses import join_address
from embedps_server.rpc.gate import Gate

_log = logging.getLogger("embedps")

Service = tuple[ServiceDescriptor, Any]

THREADS = 16
STOP_SECONDS = 2.0
# Beyond this many calls, running or waiting, more are turned away and their clients try again.
MAX_CALLS_IN_FLIGHT = 256
# gRPC's own limit spares no method, so it only bounds the calls that wait to be turned away.
_MAX_CALLS_ACCEPTED = 16 * MAX_CALLS_IN_FLIGHT
_MAX_MESSAGE_CHARS = 2000
_OPTIONS = [
    *MESSAGE_OPTIONS,
    # Otherwise a second cluster would share the port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
]


class Unanswered(Unavailable):
    """A call failed when it had taken effect, or may have.

    It travels as a plain UNAVAILABLE, without the trailer of a refusal, so clients repeat the call.
    """


@contextmanager
def unanswered_on_failure(state: str) -> Iterator[None]:
    """For the work after a call has taken effect. `state` tells the user how far it has come."""
    try:
        yield
    except Unanswered:
        raise
    except Exception as failure:
        cause = str(failure) if isinstance(failure, Error | OSError) else repr(failure)
        raise Unanswered(f"{state}: {cause}") from failure


def after_reply(context: Any, work: Callable[[], None]) -> None:
    """For work that ends the server."""
    timer = threading.Timer(0.2, work)
    if not context.add_callback(timer.start):
        timer.start()


def takes_bytes(method: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a method that parses its request and serializes its reply by itself."""
    method.takes_bytes = True  # type: ignore[attr-defined]
    return method


def error_for(failure: Exception) -> Error:
    """What the caller is told. All but `Unanswered` travel as refusals."""
    if isinstance(failure, Error):
        return failure
    if isinstance(failure, MemoryError):
        return CapacityExceeded(f"out of memory: {failure}")
    if isinstance(failure, OSError):
        return Unavailable(str(failure))
    _log.exception("a call failed")
    return Error(f"internal error: {failure!r}")


def message_of(error: Error) -> str:
    return str(error)[:_MAX_MESSAGE_CHARS]


def _fail(context: Any, failure: Exception) -> NoReturn:
    error = error_for(failure)
    if not isinstance(error, Unanswered):
        context.set_trailing_metadata(trailers_of(error))
    context.abort(error.status, message_of(error))
    raise AssertionError("abort raises")


def behavior_of(descriptor: MethodDescriptor, method: Callable[..., Any]) -> Callable[..., Any]:
    """What gRPC calls: bytes in and out, and errors as statuses."""
    request_type = GetMessageClass(descriptor.input_type)
    own_bytes = getattr(method, "takes_bytes", False)

    def unary(raw: bytes, context: Any) -> bytes:
        try:
            if own_bytes:
                return method(raw, context)
            reply = method(parse(request_type, raw), context)
            with unanswered_on_failure("the reply could not be built"):
                return reply.SerializeToString()
        except Exception as failure:
            _fail(context, failure)

    def stream(raws: Iterator[bytes], context: Any) -> Iterator[bytes]:
        try:
            yield from method(raws, context)
        except grpc.RpcError:
            return  # The client went away.
        except Exception as failure:
            _fail(context, failure)

    return stream if descriptor.client_streaming else unary


def _handler(descriptor: MethodDescriptor, method: Callable[..., Any], gate: Gate) -> Any:
    behavior = behavior_of(descriptor, method)
    if descriptor.client_streaming:
        return grpc.stream_stream_rpc_method_handler(behavior)
    return grpc.unary_unary_rpc_method_handler(gate.route(descriptor.full_name, behavior))


class Host:
    """Listens only from `start` on: until then clients are refused at once, and try again."""

    def __init__(self, listener: Listener, security: Security, streams: int = 0) -> None:
        """`streams` is how many calls may stay open beside the others."""
        self._gate = Gate(security, THREADS + streams, MAX_CALLS_IN_FLIGHT)
        self._server = grpc.server(
            self._gate.pool,
            interceptors=[self._gate],
            options=_OPTIONS,
            maximum_concurrent_rpcs=_MAX_CALLS_ACCEPTED,
        )
        self._listener, self._security = listener, security
        self._health = health.HealthServicer()

    def start(self, services: Sequence[Service], unlisted: Sequence[Service] = ()) -> None:
        """Health and reflection know nothing of the `unlisted`."""
        for descriptor, servicer in (*services, *unlisted):
            handlers = {
                each.name: _handler(each, getattr(servicer, each.name), self._gate)
                for each in descriptor.methods
            }
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
            )
        for descriptor, _ in services:
            self._health.set(descriptor.full_name, health_pb2.HealthCheckResponse.SERVING)
        # Older releases of the health service have fewer methods.
        methods = health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name
        probes = {name: self._gate.at_once(getattr(self._health, name)) for name in methods}
        health_pb2_grpc.add_HealthServicer_to_server(SimpleNamespace(**probes), self._server)
        names = [descriptor.full_name for descriptor, _ in services]
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self.port = self._bind()
        self._server.start()

    def _bind(self) -> int:
        address, security = join_address(self._listener.host, self._listener.port), self._security
        try:
            if security.cert_file is None or security.key_file is None:
                return self._server.add_insecure_port(address)
            pair = (read_pem(security.key_file), read_pem(security.cert_file))
            return self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError as error:
            causes = "the port is taken, or the address is not this machine's"
            causes += ", or the TLS key does not match" if security.cert_file else ""
            raise InvalidArgument(f"cannot listen on {address}: {causes}") from error

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace=STOP_SECONDS).wait()
