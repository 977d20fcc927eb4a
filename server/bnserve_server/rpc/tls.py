"""The server's TLS certificates, for gRPC and the direct channel alike."""

import ssl
from typing import Any

import grpc

from bnserve_kernels.errors import invalid
from bnserve_protos.wire.channel import pem
from bnserve_server.config import Config
from bnserve_server.rpc.watched_files import Watched


class Certificates:
    """Reloads the files when they change. New ones apply to new connections."""

    def __init__(self, config: Config) -> None:
        if not (config.tls_cert and config.tls_key):
            raise invalid("--tls-cert and --tls-key", "both, for TLS", "not both")
        self._config = config
        files = config.tls_cert, config.tls_key, config.tls_client_ca
        self._files = Watched("TLS certificate, key or client authority", files, self._parse)
        self._in_use = self._files.current()[1]

    @classmethod
    def of(cls, config: Config) -> "Certificates | None":
        return cls(config) if config.tls_cert or config.tls_key or config.tls_client_ca else None

    def ssl_context(self) -> ssl.SSLContext:
        return self._files.current()[0]

    def grpc_credentials(self) -> grpc.ServerCredentials:
        asks_clients = self._config.tls_client_ca is not None
        return grpc.dynamic_ssl_server_credentials(self._in_use, self._fetch, asks_clients)

    def _fetch(self) -> Any:
        """Called by gRPC for each new connection. None keeps the credentials as they are."""
        before, self._in_use = self._in_use, self._files.current()[1]
        return None if self._in_use is before else self._in_use

    def _parse(
        self, cert: bytes, key: bytes, client_ca: bytes | None
    ) -> tuple[ssl.SSLContext, Any]:
        # This also says what is wrong with a file, where gRPC says only that it could not bind.
        config, context = self._config, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(str(config.tls_cert), str(config.tls_key), password="")
        context.num_tickets = 0
        if client_ca is not None:
            context.load_verify_locations(str(config.tls_client_ca))
            context.verify_mode = ssl.CERT_REQUIRED
        pair = pem(key), pem(cert)
        return context, grpc.ssl_server_certificate_configuration(
            [pair], client_ca and pem(client_ca)
        )
