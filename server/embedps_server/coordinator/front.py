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
from embedps_server.rpc.gate import STATUS_METHODS
from embedps_server.rpc.hosting import Service, Unanswered

_PASSED_ON = "embedps-passed-on"
# It is about the very process that is called.
_OWN_METHOD = "RestartCoordinator"
# Without a deadline, gRPC says that centuries are left, and takes no such timeout.
_LONGEST_SECONDS = 1e6
# These have few threads, which a frozen coordinator must not keep.
_STATUS_SECONDS = 1.0


class Front:
    def __init__(self, office: Office, security: Security, machine: Machine) -> None:
        self._office, self._trusted, self._open_channel = office, security.trusted, machine.open_channel
        self._channel: tuple[str, grpc.Channel] | None = None

    def service(self) -> Service:
        return self._fronted(coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"], lambda own: own)

    def beside(self, service: Service) -> Service:
        """Another one, which only the coordinator in charge may serve."""
        descriptor, fronted = self._fronted(service[0], lambda _own: service[1])
        if _OWN_METHOD in descriptor.methods_by_name:
            setattr(fronted, _OWN_METHOD, getattr(service[1], _OWN_METHOD))
        return descriptor, fronted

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
        seconds = _STATUS_SECONDS if method.full_name in STATUS_METHODS else _LONGEST_SECONDS
        path = f"/{method.containing_service.full_name}/{method.name}"
        call: Any = self._channel_to(holder.address).unary_unary(path)
        try:
            raw = call(request.SerializeToString(), min(context.time_remaining(), seconds), passed_on)
        except grpc.RpcError as failure:
            error = error_from(failure, f"coordinator at {holder.address}")
            if is_refusal(failure):
                raise error from None
            self._channel = None
            raise Unanswered(str(error)) from None
        return GetMessageClass(method.output_type).FromString(raw)

    def _channel_to(self, address: str) -> grpc.Channel:
        """One that is replaced closes once its last call has ended."""
        kept = self._channel
        if kept is None or kept[0] != address:
            kept = self._channel = address, self._open_channel(address, self._trusted)
        return kept[1]
