"""A coordinator's services as callers see them: a standby passes each call on to the one in charge."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from embedps._wire.grpc_errors import error_from, is_refusal
from embedps.v1 import coordinator_pb2
from embedps_server.config import Security
from embedps_server.coordinator.office import Office
from embedps_server.coordinator.service import Coordinator
from embedps_server.machine.machine import Machine
from embedps_server.rpc.hosting import Service, Unanswered

_PASSED_ON = "embedps-passed-on"
# Without a deadline, gRPC says that centuries are left, and takes no such timeout.
_LONGEST_SECONDS = 1e6


class Front:
    def __init__(self, office: Office, security: Security, machine: Machine) -> None:
        self._office, self._trusted, self._open_channel = office, security.trusted, machine.open_channel

    def service(self) -> Service:
        return self._fronted(coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"], lambda own: own)

    def beside(self, service: Service) -> Service:
        """Another one, which only the coordinator in charge may serve."""
        return self._fronted(service[0], lambda _own: service[1])

    def _fronted(self, descriptor: ServiceDescriptor, servicer_of: Callable[[Coordinator], Any]) -> Service:
        methods = {method.name: partial(self._serve, method, servicer_of) for method in descriptor.methods}
        return descriptor, SimpleNamespace(**methods)

    def _serve(
        self, method: MethodDescriptor, servicer_of: Callable[[Coordinator], Any], request: Any, context: Any
    ) -> Any:
        office = self._office
        if (coordinator := office.coordinator) is not None:
            return getattr(servicer_of(coordinator), method.name)(request, context)
        if office.problem is not None:
            raise type(office.problem)(str(office.problem))
        holder, metadata = office.holder, dict(context.invocation_metadata())
        if holder.charge or not holder.address or _PASSED_ON in metadata:
            raise Unanswered(office.surroundings.catalog_problem or "no coordinator is in charge yet")
        passed_on = [(_PASSED_ON, "1"), *(each for each in metadata.items() if each[0] == "authorization")]
        # Clients soon learn who is in charge, so a channel would seldom be used twice.
        with self._open_channel(holder.address, self._trusted) as channel:
            call: Any = channel.unary_unary(f"/{method.containing_service.full_name}/{method.name}")
            try:
                raw = call(
                    request.SerializeToString(), min(context.time_remaining(), _LONGEST_SECONDS), passed_on
                )
            except grpc.RpcError as failure:
                error = error_from(failure, f"coordinator at {holder.address}")
                raise (error if is_refusal(failure) else Unanswered(str(error))) from None
        return GetMessageClass(method.output_type).FromString(raw)
