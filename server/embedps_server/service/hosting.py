"""A gRPC server with our rules: the token, TLS, error statuses, health and reflection."""

import hmac
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from embedps._errors import CapacityExceeded, Error, InvalidArgument, Unauthenticated, Unavailable
from embedps._transport.channel import MESSAGE_OPTIONS, call_metadata, read_pem
from embedps._transport.status import ERROR_TRAILER
from embedps._wire.framing import parse
from embedps_server.service.config import Listener, Security

_log = logging.getLogger("embedps")

Service = tuple[ServiceDescriptor, Any]

THREADS = 16
# Beyond this many calls, running or waiting, gRPC refuses at once and clients try again.
MAX_CALLS_IN_FLIGHT = 256
_MAX_MESSAGE_CHARS = 2000
_OPTIONS = [
    *MESSAGE_OPTIONS,
    # Otherwise a second cluster would share the port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_time_ms", 30_000),
]
_HEALTH_PREFIX = f"/{health.SERVICE_NAME}/"


def takes_bytes(method: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a method that parses its request and serializes its reply by itself."""
    method.takes_bytes = True  # type: ignore[attr-defined]
    return method


def _refuse(context: Any, failure: Exception) -> NoReturn:
    if isinstance(failure, Error):
        error = failure
    elif isinstance(failure, MemoryError):
        error = CapacityExceeded(f"out of memory: {failure}")
    elif isinstance(failure, OSError):
        error = Unavailable(str(failure))
    else:
        _log.exception("a call failed")
        error = Error(f"internal error: {failure!r}")
    context.set_trailing_metadata(((ERROR_TRAILER, type(error).__name__),))
    context.abort(error.status, str(error)[:_MAX_MESSAGE_CHARS])
    raise AssertionError("abort raises")


def _handler(descriptor: MethodDescriptor, method: Callable[..., Any]) -> Any:
    request_type = GetMessageClass(descriptor.input_type)
    own_bytes = getattr(method, "takes_bytes", False)

    def unary(raw: bytes, context: Any) -> bytes:
        try:
            if own_bytes:
                return method(raw, context)
            return method(parse(request_type, raw), context).SerializeToString()
        except Exception as failure:
            _refuse(context, failure)

    def stream(raws: Iterator[bytes], context: Any) -> Iterator[bytes]:
        try:
            yield from method(raws, context)
        except grpc.RpcError:
            return  # The client went away.
        except Exception as failure:
            _refuse(context, failure)

    if descriptor.client_streaming:
        return grpc.stream_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(unary)


class _TokenCheck(grpc.ServerInterceptor):
    """Runs before a request is read, for every service but health."""

    def __init__(self, token: str) -> None:
        self._expected = call_metadata(token)[0][1].encode()
        refusal = Unauthenticated("the token is missing or wrong; pass token= or set EMBEDPS_TOKEN")
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(
            lambda _, context: _refuse(context, refusal)
        )

    def intercept_service(self, continuation: Callable[..., Any], details: Any) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if details.method.startswith(_HEALTH_PREFIX) or hmac.compare_digest(given.encode(), self._expected):
            return continuation(details)
        return self._refusal


class Host:
    """Listens only from `start` on: until then clients are refused at once, and try again."""

    def __init__(self, listener: Listener, security: Security, streams: int = 0) -> None:
        """`streams` is how many calls may stay open beside the others."""
        self._server = grpc.server(
            ThreadPoolExecutor(THREADS + streams, thread_name_prefix="embedps-rpc"),
            interceptors=[_TokenCheck(security.token)] if security.token else [],
            options=_OPTIONS,
            maximum_concurrent_rpcs=MAX_CALLS_IN_FLIGHT,
        )
        self._listener, self._security = listener, security
        self._health = health.HealthServicer()

    def start(self, services: Sequence[Service]) -> None:
        for descriptor, servicer in services:
            handlers = {
                each.name: _handler(each, getattr(servicer, each.name)) for each in descriptor.methods
            }
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
            )
            self._health.set(descriptor.full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [descriptor.full_name for descriptor, _ in services]
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self._bind()
        self._server.start()

    def _bind(self) -> None:
        host, security = self._listener.host, self._security
        address = f"[{host}]:{self._listener.port}" if ":" in host else f"{host}:{self._listener.port}"
        try:
            if security.cert_file is None or security.key_file is None:
                self._server.add_insecure_port(address)
            else:
                pair = (read_pem(security.key_file), read_pem(security.cert_file))
                self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError as error:
            causes = "the port is taken, or the address is not this machine's"
            causes += ", or the TLS key does not match" if security.cert_file else ""
            raise InvalidArgument(f"cannot listen on {address}: {causes}") from error

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace=2).wait()
