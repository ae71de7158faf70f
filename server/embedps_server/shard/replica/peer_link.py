"""A primary's way to one other replica: its socket if that can be reached, and else gRPC."""

import contextlib
import socket
from typing import Any

import grpc
import numpy as np

from embedps._core.errors import Unavailable
from embedps._wire.channel import call_metadata
from embedps._wire.framing import pack
from embedps._wire.grpc_errors import error_from
from embedps._wire.sockets import GREETING_BYTES, HEADER, SocketFailure, configure, framed, send_some
from embedps.v1.replication_pb2 import Receipt, Shipment
from embedps.v1.shard_pb2 import OpenSocketReply
from embedps_server.config import Security
from embedps_server.machine.addresses import split_address
from embedps_server.machine.machine import Machine
from embedps_server.rpc.socket_peer import SHIP_CODE

# A replica that takes longer is out of step until it has caught up. Calls wait for it meanwhile.
_ANSWER_SECONDS = 3.0
_CONNECT_SECONDS = 0.5


class PeerLink:
    """For one thread, and until its first failure."""

    def __init__(self, address: str, security: Security, machine: Machine) -> None:
        self.address, self._metadata = address, call_metadata(security.token)
        self._channel = machine.open_channel(address, security.trusted)
        self._socket: socket.socket | None = None

    def _call(self, method: str, request: bytes) -> bytes:
        call: Any = self._channel.unary_unary(f"/embedps.v1.{method}")
        try:
            return call(request, _ANSWER_SECONDS, self._metadata)
        except grpc.RpcError as failure:
            raise error_from(failure, self.address) from None

    def open_socket(self) -> None:
        offer = OpenSocketReply.FromString(self._call("Shard/OpenSocket", b""))
        if not offer.port:
            return
        place = (split_address(self.address)[0], offer.port)
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            connection = undo.enter_context(socket.create_connection(place, _CONNECT_SECONDS))
            if connection.recv(GREETING_BYTES) == offer.greeting:
                connection.sendall(offer.key)
                configure(connection)
                connection.settimeout(_ANSWER_SECONDS)
                self._socket = connection
                undo.pop_all()

    def ship(self, shipment: Shipment, data: list[Any]) -> Receipt:
        pieces = pack(shipment, data)
        if self._socket is None:
            return Receipt.FromString(self._call("Replica/Ship", b"".join(pieces)))
        try:
            pieces = framed(SHIP_CODE, pieces)
            while pieces:
                pieces = send_some(self._socket, pieces)
            size, code = HEADER.unpack(_receive(self._socket, HEADER.size))
            reply = _receive(self._socket, size)
        except OSError as error:
            raise Unavailable(f"{self.address}: {error.strerror or error}") from None
        if code:
            raise error_from(SocketFailure.from_reply(code, np.frombuffer(reply, np.uint8)), self.address)
        return Receipt.FromString(reply)

    def close(self) -> None:
        self._channel.close()
        if self._socket is not None:
            self._socket.close()


def _receive(connection: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := connection.recv(size - len(received))):
            raise ConnectionError("the replica closed the socket")
        received += more
    return received
