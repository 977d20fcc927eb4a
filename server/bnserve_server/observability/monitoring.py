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

from bnserve_kernels.errors import FailedPrecondition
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
    host, _, port = address.rpartition(":")

    # Not an HTTPServer, which looks up its own name in the DNS before it serves.
    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        allow_reuse_address = daemon_threads = True
        request_queue_size = 128

        def handle_error(self, request: object, client_address: object) -> None:
            error = sys.exception()
            level = logging.DEBUG if isinstance(error, OSError) else logging.ERROR
            log(level, "a request for metrics failed", error)

    try:
        server = Server((host.strip("[]") or "127.0.0.1", int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        message = f"cannot serve metrics on {address} (--metrics): {error}"
        raise FailedPrecondition(message) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"{host or '127.0.0.1'}:{server.server_address[1]}"
        finally:
            server.shutdown()
