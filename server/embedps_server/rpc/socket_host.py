"""Serving plain sockets: any number of them, on a fixed number of threads."""

import contextlib
import logging
import os
import resource
import secrets
import select
import socket
import threading
import time

from embedps._core.errors import InvalidArgument
from embedps._wire.sockets import GREETING_BYTES, KEY_BYTES, configure
from embedps.v1.shard_pb2 import OpenSocketReply
from embedps_server.machine.addresses import family_of, is_wildcard, join_address, resolve
from embedps_server.rpc.hosting import STOP_SECONDS, THREADS
from embedps_server.rpc.message_room import MessageRoom
from embedps_server.rpc.pollers import Pollers
from embedps_server.rpc.socket_peer import ROOM, Answerer, Peer

_log = logging.getLogger("embedps")

_ROOM_BYTES = 256 << 20
_MOST_PEERS, _MOST_WITHOUT_KEY = 16_384, 1024
_LOOK_SECONDS = 0.25


class SocketHost:
    """A peer is armed for one event at a time, so only one thread ever takes its steps."""

    def __init__(self, host: str, port: int, answerer: Answerer) -> None:
        """Port 0 takes any that is free."""
        self._listener, self._answerer = _listen(host, port), answerer
        self.offer = OpenSocketReply(
            port=self._listener.getsockname()[1],
            greeting=secrets.token_bytes(GREETING_BYTES),
            key=secrets.token_bytes(KEY_BYTES),
        )
        self.read_key = secrets.token_bytes(KEY_BYTES)
        # The other descriptors are for gRPC and for files.
        self._most_peers = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, _MOST_PEERS)
        self._room: MessageRoom[Peer] = MessageRoom(_ROOM_BYTES, self._admit)
        # By descriptor, oldest first. The lock keeps one from being closed while another thread uses it.
        self._peers: dict[int, Peer] = {}
        self._newcomers: dict[int, Peer] = {}
        self._lock = threading.Lock()
        self._epoll, self._stop_signal, self._stopped = select.epoll(), os.eventfd(0), False
        self._epoll.register(self._stop_signal, select.EPOLLIN)
        self._pollers = Pollers()
        self._threads = [
            threading.Thread(target=work, name="embedps-socket", daemon=True)
            for work in [self._accept, *[self._work] * THREADS]
        ]
        for thread in self._threads:
            thread.start()

    def _accept(self) -> None:
        next_look = 0.0
        while not self._stopped:
            try:
                self._welcome(self._listener.accept()[0])
            except TimeoutError:
                pass
            except (OSError, MemoryError):
                # Out of descriptors or memory for now, or stopped.
                time.sleep(0.01)
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _LOOK_SECONDS
                self._end_overdue()

    def _welcome(self, connection: socket.socket) -> None:
        with self._lock, contextlib.ExitStack() as undo:
            undo.enter_context(connection)
            full = len(self._peers) >= self._most_peers
            while self._newcomers and (full or len(self._newcomers) >= _MOST_WITHOUT_KEY):
                oldest = self._newcomers.pop(next(iter(self._newcomers)))
                if not oldest.has_key:
                    _hang_up(oldest)
                    full = False
            if full:
                return
            with contextlib.suppress(ConnectionError):
                configure(connection)
                connection.send(self.offer.greeting)
                peer = Peer(connection, self.offer.key, self.read_key, self._answerer, self._room)
                self._epoll.register(peer.fd, select.EPOLLIN | select.EPOLLONESHOT)
                self._peers[peer.fd] = self._newcomers[peer.fd] = peer
                undo.pop_all()

    def _end_overdue(self) -> None:
        in_the_way = self._room.in_the_way()
        with self._lock:
            self._newcomers = {fd: peer for fd, peer in self._newcomers.items() if not peer.has_key}
            for peer in [*self._newcomers.values(), *in_the_way]:
                if self._peers.get(peer.fd) is peer and peer.is_overdue():
                    _hang_up(peer)

    def _work(self) -> None:
        while True:
            with self._pollers:
                ((fd, _),) = self._epoll.poll(maxevents=1)
            if self._stopped:
                return
            with self._lock:
                peer = self._peers[fd]
            self._step(peer)

    def _step(self, peer: Peer) -> None:
        try:
            awaited = next(peer.steps)
            if awaited == ROOM:
                self._room.wait(peer, peer.size)
            else:
                self._arm(peer, awaited)
        except Exception as error:
            if not isinstance(error, StopIteration | OSError):
                _log.exception("a socket failed")
            self._close(peer)

    def _admit(self, peer: Peer) -> None:
        peer.start_clock()
        # The usual state of a socket, so that it takes its next step at once.
        self._arm(peer, select.EPOLLOUT)

    def _arm(self, peer: Peer, event: int) -> None:
        peer.awaits = event
        self._epoll.modify(peer.fd, event | select.EPOLLONESHOT)

    def _close(self, peer: Peer) -> None:
        with self._lock:
            del self._peers[peer.fd]
            self._newcomers.pop(peer.fd, None)
            self._epoll.unregister(peer.fd)
            peer.connection.close()
        self._room.set_held(peer, 0)

    def stop(self) -> None:
        """Calls that are being served get a moment to end. Clients repeat the others."""
        self._stopped, end = True, time.monotonic() + STOP_SECONDS
        os.eventfd_write(self._stop_signal, 1)
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(max(end - time.monotonic(), 0))
        self._listener.close()
        with self._lock:
            for peer in self._peers.values():
                _hang_up(peer)
        threading.Thread(target=self._free_once_idle, daemon=True).start()

    def _free_once_idle(self) -> None:
        for thread in self._threads:
            thread.join()
        for peer in self._peers.values():
            peer.connection.close()
        self._epoll.close()
        os.close(self._stop_signal)


def _listen(host: str, port: int) -> socket.socket:
    ip = resolve(host)
    try:
        # As gRPC's does, a wildcard takes both kinds of address where the machine has them.
        if both := is_wildcard(host) and socket.has_dualstack_ipv6():
            ip = "::"
        listener = socket.create_server((ip, port), family=family_of(ip), backlog=4096, dualstack_ipv6=both)
    except OSError as error:
        raise InvalidArgument(
            f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0)}"
        ) from error
    listener.settimeout(_LOOK_SECONDS)
    return listener


def _hang_up(peer: Peer) -> None:
    """Its next step finds that out, and closes it."""
    with contextlib.suppress(OSError):
        peer.connection.shutdown(socket.SHUT_RDWR)
