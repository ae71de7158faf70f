"""A slow network on loopback."""

import contextlib
import queue
import socket
import threading
import time


class DelayedLinks:
    """One relay per `host:port` in `targets`. Bytes arrive `seconds` late, each way, at full bandwidth."""

    def __init__(self, targets: list[str], seconds: float) -> None:
        self._seconds = seconds
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in targets]
        for listener, target in zip(self._listeners, targets, strict=True):
            threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()

    def addresses(self) -> list[str]:
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in self._listeners]

    def _accept(self, listener: socket.socket, target: str) -> None:
        host, _, port = target.rpartition(":")
        while True:
            near, far = listener.accept()[0], socket.create_connection((host, int(port)))
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                threading.Thread(target=self._receive, args=(source, under_way), daemon=True).start()
                threading.Thread(target=_deliver, args=(under_way, sink), daemon=True).start()

    def _receive(self, source: socket.socket, under_way: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                under_way.put((time.monotonic() + self._seconds, data))
        under_way.put((0, b""))


def _deliver(under_way: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
    with contextlib.suppress(OSError), sink:
        for due, data in iter(under_way.get, (0, b"")):
            time.sleep(max(due - time.monotonic(), 0))
            sink.sendall(data)
