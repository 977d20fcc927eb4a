"""The server's TLS credentials, reloaded when their files change."""

import ssl
from typing import Any

import grpc

from bnserve_kernels.errors import invalid
from bnserve_server.config import Config
from bnserve_server.rpc.files import Watched


def credentials(config: Config) -> grpc.ServerCredentials | None:
    files = config.tls_cert, config.tls_key, config.tls_client_ca
    if not any(files):
        return None
    if not (config.tls_cert and config.tls_key):
        raise invalid("--tls-cert and --tls-key", "both, for TLS", "not both")

    def parse(cert: bytes, key: bytes, client_ca: bytes | None) -> Any:
        # gRPC says only that it could not bind; the standard library says what is wrong.
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trial.load_cert_chain(str(config.tls_cert), str(config.tls_key), password="")
        if client_ca is not None:
            trial.load_verify_locations(str(config.tls_client_ca))
        return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)

    watched = Watched("TLS certificate, key or client authority", files, parse)
    in_use = watched.current()

    def fetch() -> Any:
        """Called for each new connection. None keeps the credentials as they are."""
        nonlocal in_use
        before, in_use = in_use, watched.current()
        return None if in_use is before else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, fetch, config.tls_client_ca is not None)
