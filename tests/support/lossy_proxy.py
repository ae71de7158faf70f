"""A TCP proxy that can lose what a server says."""

import contextlib
import socket
import threading


class LossyProxy:
    """After `lose_replies()`, requests still arrive, until `cut()` ends every connection."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target, self._sockets, self._losing = (host, int(port)), [], False
        self._forgotten = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                near, _ = self._listener.accept()
                self._sockets += [near, far := socket.create_connection(self._target)]
                for source, sink, replies in ((near, far, False), (far, near, True)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink, replies), daemon=True).start()

    def _pump(self, source, sink, replies):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                if not (replies and self._losing) and source not in self._forgotten:
                    sink.sendall(data)
        _shut(sink)

    def lose_replies(self):
        self._losing = True

    def forget(self):
        """As a NAT does: the connections so far stay open and carry nothing. New ones work."""
        self._forgotten.update(self._sockets)

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            _shut(each)
        self._losing = False

    def close(self):
        _shut(self._listener)
        self.cut()


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
