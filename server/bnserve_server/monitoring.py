"""The HTTP port: /metrics, /healthz and /readyz. It carries no tensors and no statistics."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from bnserve_kernels.errors import FailedPrecondition
from bnserve_server.metrics import Metrics


@contextlib.contextmanager
def serving(address: str, metrics: Metrics, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Serve on `address`, and yield it with the port that was bound."""

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = 10

        def do_GET(self) -> None:
            path = urlsplit(self.path).path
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

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET

    try:
        server = Server((host.strip("[]") or "127.0.0.1", int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        message = f"cannot serve metrics on {address} (--metrics): {error}"
        raise FailedPrecondition(message) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"{host or '127.0.0.1'}:{server.server_port}"
        finally:
            server.shutdown()
