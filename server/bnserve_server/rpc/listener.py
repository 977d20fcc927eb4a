"""The gRPC server and the ports beside it: their addresses, services, health and drain."""

import asyncio
import contextlib
import functools
import socket
from collections import defaultdict
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from bnserve_kernels.errors import FailedPrecondition, Unauthenticated
from bnserve_protos.wire import channel
from bnserve_server.budget import GRPC_WINDOW
from bnserve_server.rpc import stream
from bnserve_server.rpc.admission import Admission, Context
from bnserve_server.rpc.auth import Certificates, TokenInterceptor, Tokens
from bnserve_server.rpc.direct import DirectListener
from bnserve_server.rpc.fast_inference import FastInference
from bnserve_server.rpc.health import Health, Reflection
from bnserve_server.rpc.methods import BATCH_NORM, METHODS, OPEN_INFERENCE, SESSIONS
from bnserve_server.rpc.unary import Unary
from bnserve_server.services import Services

_CONNECTION_AGE_MS = 300_000


class Listener:
    """The gRPC server. It binds at once, reports health from `start`, and serves from `open`."""

    def __init__(self, services: Services) -> None:
        self._config = config = services.config
        self._admission = Admission(services, Tokens(config))
        self._fast = FastInference(services)
        self._health = Health(("", BATCH_NORM, SESSIONS))
        tokens = self._admission.tokens
        interceptors = [TokenInterceptor(tokens, self._refusal)] if tokens.required else []
        self._server = grpc.aio.server(interceptors=interceptors, options=_options(services))
        self._add_services()
        self._certificates = certificates = Certificates.of(config)
        self._require_secure(config.listen, certificates)
        for address in (config.direct, config.http):
            if address and address.lower() != "off":
                self._require_secure(address, certificates)
        self.address = self._bind(certificates)
        self._direct = DirectListener(config, self.address, certificates)
        self.direct_address = self._direct.address
        self._http = None
        if config.http and config.http.lower() != "off":
            from bnserve_server.rpc.http import HttpListener  # aiohttp is slow to import.

            self._http = HttpListener(config.http, self._admission, certificates)
        self.http_address = self._http.address if self._http else None

    @property
    def is_serving(self) -> bool:
        return self._health.is_serving

    async def start(self) -> None:
        await self._server.start()
        self._direct.start()
        if self._http:
            self._http.start()

    def open(self) -> None:
        self._admission.warm.set()
        self._health.opened.set_result(None)

    def reload(self) -> None:
        """Read the token and TLS files now. Otherwise a change takes up to a second to apply."""
        self._admission.tokens.reload()
        if self._certificates:
            self._certificates.reload()

    async def drain(self) -> None:
        self._health.closed.set_result(None)
        grace = self._config.drain_seconds if self._admission.warm.is_set() else 0
        self._admission.close()
        async with asyncio.TaskGroup() as ports:
            ports.create_task(self._server.stop(grace))
            if self._http:
                ports.create_task(self._http.drain(grace))
        await self._direct.close()

    def _add_services(self) -> None:
        unary = Unary(self._admission)
        services: dict[str, dict[str, Any]] = defaultdict(dict)
        services[BATCH_NORM]["Stream"] = self._admission.handler(stream.LABELS, self._serve_stream)
        for method in (*METHODS.values(), *OPEN_INFERENCE):
            labels, serve = (
                ("unary", method.service, method.name),
                functools.partial(unary.serve, method),
            )
            services[method.service][method.name] = self._admission.handler(labels, serve)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*service) for service in services.items()]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = BATCH_NORM, SESSIONS, health.SERVICE_NAME, reflection.SERVICE_NAME
        described = Reflection(listed, self._health.closed)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(described, self._server)

    async def _serve_stream(self, context: Context) -> None:
        await stream.Stream(self._admission, self._direct, self._fast, context).serve()

    def _require_secure(self, address: str, certificates: Certificates | None) -> None:
        config = self._config
        is_secure = certificates and (self._admission.tokens.required or config.tls_client_ca)
        if not (channel.is_local(address) or is_secure or config.insecure):
            raise FailedPrecondition(
                f"{address} is not loopback, so it needs TLS (--tls-cert, --tls-key) with tokens "
                "(--token-file) or client certificates (--tls-client-ca), or else --insecure"
            )

    def _bind(self, certificates: Certificates | None) -> str:
        address = self._config.listen
        if _is_taken(address):
            raise FailedPrecondition(f"cannot listen on {address}: another server is there")
        try:
            if certificates:
                port = self._server.add_secure_port(address, certificates.grpc_credentials())
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            message = f"cannot listen on {address} (--listen): it is in use, or not this machine's"
            raise FailedPrecondition(message) from None
        return address if address.startswith("unix") else f"{address.rpartition(':')[0]}:{port}"

    def _refusal(self, path: str, error: Unauthenticated) -> Any:
        """Return the handler for a caller with no valid token. Probes may still check health."""
        _, service, name = path.split("/")

        async def refuse(context: Context) -> None:
            raise error

        async def check_health(_: object, context: Context) -> bytes:
            return bytes(self._health.status().SerializeToString())

        if (service, name) == (health.SERVICE_NAME, "Check"):
            return grpc.stream_unary_rpc_method_handler(check_health)
        kind = "bidi_stream" if name in ("Stream", "ServerReflectionInfo") else "unary"
        return self._admission.handler((kind, service, name), refuse)


def _options(services: Services) -> list[tuple[str, int | str]]:
    most_pending = min(max(2 * services.config.max_streams, 1000), 2**30)
    options = dict(channel.OPTIONS) | {
        "grpc.so_reuseport": 0,
        "grpc.http2.min_ping_interval_without_data_ms": channel.KEEPALIVE_MS // 4,
        # Twice the limit, so that a message somewhat over it gets our error and its advice.
        "grpc.max_receive_message_length": min(2 * services.config.max_message_bytes, 2**31 - 1),
        # By default gRPC cancels calls once a thousand wait for the event loop to take them.
        "grpc.server.max_pending_requests": most_pending,
        "grpc.server.max_pending_requests_hard_limit": most_pending + 1,
        # Decompression would let a small message take a large one's memory.
        "grpc.compression_enabled_algorithms_bitset": 1,
    }
    if services.budget.window < GRPC_WINDOW:
        options |= channel.fixed_window(services.budget.window)
    if services.store.database.shared:
        # A generated client looks for new replicas only when a connection ends. Open calls go on.
        options["grpc.max_connection_age_ms"] = _CONNECTION_AGE_MS
    return list(options.items())


def _is_taken(address: str) -> bool:
    """Say whether a server listens there. gRPC would unlink its socket, or bind beside it."""
    with contextlib.suppress(OSError, ValueError, OverflowError):
        if address.startswith("unix:"):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(address.removeprefix("unix:").removeprefix("//"))
            return True
        host, _, port = address.rpartition(":")
        if host.lower() == "localhost":
            socket.create_connection((host, int(port)), timeout=1).close()
            return True
    return False
