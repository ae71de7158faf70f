"""psctl health: a probe for Docker and Kubernetes. It loads no kernels, so it is cheap to run often."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from embedps._core.errors import InvalidArgument, Unavailable
from embedps_server.cli.options import DEFAULT_PORT, AsJson, CaFile, Timeout, split_list
from embedps_server.cli.output import printer
from embedps_server.cli.target import LONGEST_TIMEOUT
from embedps_server.machine.addresses import LOOPBACK, split_address


def health(
    context: typer.Context,
    address: Annotated[
        str,
        typer.Option(envvar="EMBEDPS_ADDRESS", metavar="HOST:PORT", help="The coordinator or shard to ask."),
    ] = f"{LOOPBACK}:{DEFAULT_PORT}",
    ca_file: CaFile = None,
    timeout: Timeout = 5.0,
    as_json: AsJson = False,
    http_port: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT", help="Instead, ask the node that serves this port about all its processes."
        ),
    ] = None,
) -> None:
    """Check that one process, or one node, serves. It needs no token, and exits with 3 if not."""
    timeout = min(LONGEST_TIMEOUT, timeout)
    if http_port:
        # Their variables may be set for a whole container.
        sources = {getattr(context.get_parameter_source(name), "name", "") for name in ("address", "ca_file")}
        if "COMMANDLINE" in sources:
            raise InvalidArgument("--http-port goes with neither --address nor --ca-file")
        address = http_port if ":" in http_port else f"{LOOPBACK}:{http_port}"
        split_address(address)
        status = _ask_node(address, timeout)
    else:
        address, status = _ask_any(split_list(address), ca_file, timeout)
    if as_json:
        printer.print_json({"address": address, "status": status})
    else:
        printer.result(f"{address} {status}")
    if status != "SERVING":
        raise Unavailable(f"{address} is running but does not serve; see psctl status")


def _ask_node(address: str, timeout: float) -> str:
    from http.client import HTTPConnection, HTTPException

    try:
        with contextlib.closing(HTTPConnection(address, timeout=timeout)) as connection:
            connection.request("GET", "/ready")
            return "SERVING" if connection.getresponse().status == 200 else "NOT_SERVING"
    except (OSError, HTTPException) as error:
        raise Unavailable(f"{address} does not answer: {error}") from None


def _ask_any(addresses: list[str], ca_file: Path | None, timeout: float) -> tuple[str, str]:
    """The first that answers, and what it says."""
    for address in addresses:
        split_address(address)
    for address in addresses[:-1]:
        with contextlib.suppress(Unavailable):
            return address, _ask_process(address, ca_file, timeout)
    return addresses[-1], _ask_process(addresses[-1], ca_file, timeout)


def _ask_process(address: str, ca_file: Path | None, timeout: float) -> str:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    options = [("grpc.enable_http_proxy", 0)]
    if ca_file:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(ca_file.read_bytes()), options)
    else:
        channel = grpc.insecure_channel(address, options)
    try:
        with channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=timeout
            )
    except grpc.RpcError as error:
        raise Unavailable(f"{address} does not answer: {error.details()}") from None
    return str(health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status))
