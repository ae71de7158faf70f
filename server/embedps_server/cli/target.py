"""How a command names a cluster and reaches it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from embedps._core.errors import Unavailable
from embedps_server.cli.options import (
    DEFAULT_PORT,
    Address,
    CaFile,
    Timeout,
    TokenFile,
    read_token,
    split_list,
)
from embedps_server.machine import addresses

if TYPE_CHECKING:
    import embedps
    from embedps.v1.coordinator_pb2 import Cluster

_HANDSHAKE_SECONDS = 2.0
# A timeout of centuries, or inf, overflows: gRPC then fails the call at once.
LONGEST_TIMEOUT = 1e8


@dataclass(frozen=True)
class Target:
    """The cluster that a command talks to."""

    address: str
    token: str | None = field(repr=False)
    ca_file: str | None
    timeout: float

    @property
    def coordinators(self) -> list[str]:
        return [addresses.join_address(*addresses.split_address(each)) for each in split_list(self.address)]

    def is_listening(self) -> bool:
        return any(map(addresses.accepts_connections, self.coordinators))

    def connect(self, **options: Any) -> "embedps.Client":
        """A trainer waits for its cluster to come up; an operator is told at once that it is not there."""
        if not self.is_listening():
            raise Unavailable(
                f"nothing listens at {self.address}; start a cluster with psctl up, "
                "or name another with --address or EMBEDPS_ADDRESS",
            )
        import embedps

        timeout = min(LONGEST_TIMEOUT, self.timeout)
        try:
            return embedps.connect(
                self.address, token=self.token, ca_file=self.ca_file, timeout=timeout, **options
            )
        except Unavailable as error:
            hint = "" if self.ca_file else ". If the cluster uses TLS, pass --ca-file"
            raise Unavailable(f"{error}{hint}") from None

    def _first_that_answers(self) -> str:
        """The last if no other does, so that the call itself says what is wrong."""
        import grpc

        from embedps._wire.channel import open_channel

        *others, last = self.coordinators
        for address in filter(addresses.accepts_connections, others):
            # The port of a frozen process accepts connections too.
            with open_channel(address, self.ca_file) as channel, contextlib.suppress(grpc.FutureTimeoutError):
                grpc.channel_ready_future(channel).result(min(self.timeout, _HANDSHAKE_SECONDS))
                return address
        return last

    @contextlib.contextmanager
    def calls(self) -> Iterator[Callable[..., Any]]:
        """Yields `call(method, request, timeout=)` on the Admin and Coordinator services."""
        import grpc

        from embedps._wire.channel import call_metadata, open_channel
        from embedps._wire.grpc_errors import error_from
        from embedps.v1.admin_pb2_grpc import AdminStub
        from embedps.v1.coordinator_pb2_grpc import CoordinatorStub

        address = self._first_that_answers()
        with open_channel(address, self.ca_file) as channel:
            methods = vars(AdminStub(channel)) | vars(CoordinatorStub(channel))

            def call(method: str, request: object, timeout: float = self.timeout) -> Any:
                try:
                    return methods[method](request, min(LONGEST_TIMEOUT, timeout), call_metadata(self.token))
                except grpc.RpcError as error:
                    raise error_from(error, f"the coordinator at {address}") from None

            yield call

    def call(self, method: str, request: object, timeout: float | None = None) -> Any:
        """On a connection of its own, since coordinators come and go."""
        with self.calls() as call:
            return call(method, request, timeout or self.timeout)

    def get_cluster(self) -> "Cluster":
        from embedps.v1.coordinator_pb2 import GetClusterRequest

        cluster: Cluster = self.call("GetCluster", GetClusterRequest(follows_scaling=True))
        return cluster


def _target(
    *,
    address: Address = f"127.0.0.1:{DEFAULT_PORT}",
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    timeout: Timeout = 15.0,
) -> Target:
    return Target(address, read_token(token_file), str(ca_file) if ca_file else None, timeout)


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --address, --token-file, --ca-file and --timeout as its first argument, a `Target`."""
    shared = inspect.signature(_target).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        target = _target(**{name: arguments.pop(name) for name in shared})
        command(target, **arguments)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
