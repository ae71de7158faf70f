"""psctl health: a probe for Docker and Kubernetes. It loads no kernels, so it is cheap to run often."""

from typing import Annotated

import typer

from ..cluster.addresses import LOOPBACK, split_address
from ..cluster.errors import ClusterError
from . import printer
from .options import DEFAULT_PORT, AsJson, CaFile, Timeout


def health(
    address: Annotated[
        str, typer.Option(envvar="EMBEDPS_ADDRESS", metavar="HOST:PORT", help="A coordinator or a shard.")
    ] = f"{LOOPBACK}:{DEFAULT_PORT}",
    ca_file: CaFile = None,
    timeout: Timeout = 5.0,
    as_json: AsJson = False,
) -> None:
    """Ask one process for its standard gRPC health. Needs no token."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    split_address(address)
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
        raise ClusterError("Unavailable", f"{address} does not answer: {error.details()}") from None
    status = health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)
    if as_json:
        printer.print_json({"address": address, "status": status})
    else:
        printer.result(f"{address} {status}")
    if status != "SERVING":
        raise ClusterError("Unavailable", f"{address} is running but does not serve; see psctl status")
