"""How a command names a cluster and reaches it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from embedps._core.errors import Unavailable
from embedps_server.cli.options import DEFAULT_PORT, Address, CaFile, Timeout, TokenFile, read_token
from embedps_server.machine import addresses

if TYPE_CHECKING:
    import embedps


@dataclass(frozen=True)
class Target:
    """The cluster that a command talks to."""

    address: str
    token: str | None = field(repr=False)
    ca_file: str | None
    timeout: float

    def connect(self, **options: Any) -> "embedps.Client":
        """A trainer waits for its cluster to come up; an operator is told at once that it is not there."""
        if not addresses.accepts_connections(self.address):
            raise Unavailable(
                f"nothing listens at {self.address}; start a cluster with psctl up, "
                "or name another with --address or EMBEDPS_ADDRESS",
            )
        import embedps

        try:
            return embedps.connect(
                self.address, token=self.token, ca_file=self.ca_file, timeout=self.timeout, **options
            )
        except Unavailable as error:
            hint = "" if self.ca_file else ". If the cluster uses TLS, pass --ca-file"
            raise Unavailable(f"{error}{hint}") from None

    @contextlib.contextmanager
    def admin(self) -> Iterator[Callable[..., Any]]:
        """Yields `call(method, request, timeout=)` on the Admin service."""
        import grpc

        from embedps._wire.channel import call_metadata, open_channel
        from embedps._wire.grpc_errors import error_from
        from embedps.v1.admin_pb2_grpc import AdminStub

        addresses.split_address(self.address)
        with open_channel(self.address, self.ca_file) as channel:
            stub = AdminStub(channel)

            def call(method: str, request: object, timeout: float = self.timeout) -> Any:
                try:
                    return getattr(stub, method)(request, timeout=timeout, metadata=call_metadata(self.token))
                except grpc.RpcError as error:
                    raise error_from(error, f"the coordinator at {self.address}") from None

            yield call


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
