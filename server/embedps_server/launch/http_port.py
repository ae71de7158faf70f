"""A node's own port for probes and scrapers, which need not know which shards it runs."""

import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from embedps_server.launch import named_actors
from embedps_server.launch.posts import plain_name
from embedps_server.machine import addresses

_ANSWER_S = 3.0
_TEXT = "text/plain; charset=utf-8"


class NodePages:
    def __init__(self) -> None:
        # The actors that should be serving, or None while the node starts or stops.
        self.actor_names: Callable[[], list[str] | None] = lambda: None

    def page(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(self)
        if path == "/live":
            return HTTPStatus.OK, _TEXT, b"live\n"
        if path != "/ready":
            return HTTPStatus.NOT_FOUND, _TEXT, b"there are /live, /ready and /metrics\n"
        if reason := self._why_not_ready():
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{reason}\n".encode()
        return HTTPStatus.OK, _TEXT, b"ready\n"

    def _why_not_ready(self) -> str:
        if (names := self.actor_names()) is None:
            return "the node is starting, stopping, or waiting for the others"
        states = named_actors.ask_all(names, "state", _ANSWER_S)
        idle = [name for name in names if name not in states or not states[name].serving]
        return f"not serving: {', '.join(idle)}" if idle else ""

    def collect(self) -> Iterator[Metric]:
        names = self.actor_names() or []
        by_process = named_actors.ask_all(names, "metrics", _ANSWER_S)
        up = GaugeMetricFamily("embedps_process_up", "1 if the process serves.", labels=["process"])
        # A page may have each family only once.
        merged: dict[str, Metric] = {up.name: up}
        for name in names:
            up.add_metric([plain_name(name)], bool(by_process.get(name)))
            for family in by_process.get(name, ()):
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        yield from merged.values()


def serve_pages(host: str, port: int, pages: NodePages) -> None:
    """For as long as the process lives."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, kind, body = pages.page(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    # Not HTTPServer, which looks its own name up.
    class Server(socketserver.ThreadingTCPServer):
        address_family = addresses.family_of(addresses.resolve(host))
        allow_reuse_address = daemon_threads = True

    addresses.check_free(host, [port])
    threading.Thread(target=Server((host, port), Handler).serve_forever, daemon=True).start()
