"""Hosts and ports."""

import ipaddress
import random
import socket
from collections.abc import Iterable

from embedps._core.errors import Error, InvalidArgument, Unavailable

LOOPBACK = "127.0.0.1"
# Below Linux's ephemeral ports, so that no outgoing connection takes one while its server restarts.
_LOCAL_PORTS = range(20000, 30000)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str, default_port: int | None = None) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if (not colon or address.endswith("]")) and address and default_port:
        return address.strip("[]"), default_port
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InvalidArgument(f"expected an address as HOST:PORT, got {address!r}")
    return host.strip("[]"), int(port)


def resolve(host: str) -> str:
    """The host's IP address, IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"cannot resolve the host {host!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def own_ip_towards(host: str) -> str:
    """The address that this machine has on its route to `host`. Sends nothing."""
    ip = resolve(host)
    with socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 1))
        return str(probe.getsockname()[0])


def accepts_connections(address: str) -> bool:
    try:
        socket.create_connection(split_address(address), timeout=2).close()
    except OSError:
        return False
    return True


def check_free(host: str, ports: Iterable[int]) -> None:
    ip = resolve(host)
    for port in ports:
        try:
            with socket.socket(family_of(ip)) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((ip, port))
        except OSError as error:
            message = f"cannot listen on {join_address(host, port)}: {error.strerror}"
            raise Unavailable(message) from None


def reserve_ports(count: int) -> tuple[int, list[socket.socket]]:
    """The first of `count` consecutive free loopback ports, and sockets that reserve them until closed.

    The sockets hold the same numbers in UDP. That leaves the TCP ports to the servers, yet keeps other
    local clusters off them, even while a server is down.
    """
    for _ in range(200):
        first = random.SystemRandom().choice(_LOCAL_PORTS)
        ports = range(first, first + count)
        held = []
        try:
            for port in ports:
                held.append(socket.socket(type=socket.SOCK_DGRAM))
                held[-1].bind((LOOPBACK, port))
            check_free(LOOPBACK, ports)
        except (OSError, Error):
            for reservation in held:
                reservation.close()
        else:
            return first, held
    raise Unavailable(f"found no {count} consecutive free ports on {LOOPBACK}")
