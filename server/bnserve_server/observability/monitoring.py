"""The HTTP port: /metrics, /healthz and /readyz. It carries no tensors and no statistics."""

import contextlib
import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from socketserver import ThreadingTCPServer

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from bnserve_server import ports
from bnserve_server.observability.logs import log
from bnserve_server.observability.metrics import Metrics


@contextlib.contextmanager
def serving(address: str, metrics: Metrics, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Serve on `address`, and yield it with the port that was bound."""

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path == "/healthz" or (path == "/readyz" and is_ready()):
                self._answer(HTTPStatus.OK)
            else:
                known = path == "/readyz"
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE if known else HTTPStatus.NOT_FOUND)

        def _answer(self, status: HTTPStatus) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"{status.phrase}\n".encode())

    Handler.registry.register(metrics)
    ProcessCollector(registry=Handler.registry)

    # Not an HTTPServer, which looks up its own name in the DNS before it serves.
    class Server(ThreadingTCPServer):
        daemon_threads = True

        def __init__(self, listener: socket.socket) -> None:
            super().__init__(listener.getsockname(), Handler, bind_and_activate=False)
            self.socket.close()
            self.socket = listener

        def handle_error(self, request: object, client_address: object) -> None:
            error = sys.exception()
            level = logging.DEBUG if isinstance(error, OSError) else logging.ERROR
            log(level, "a request for metrics failed", error)

    if not address.rpartition(":")[0]:
        address = f"127.0.0.1:{address.removeprefix(':')}"
    with Server(ports.bind(address, "--metrics")) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield ports.address_of(server.socket.getsockname())
        finally:
            server.shutdown()
