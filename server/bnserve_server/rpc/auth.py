"""Bearer tokens and TLS certificates, from files that may be replaced while the server runs."""

import hashlib
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc

from bnserve_kernels.errors import FailedPrecondition, InvalidArgument, Unauthenticated
from bnserve_protos.wire.channel import pem
from bnserve_protos.wire.tokens import tokens_in
from bnserve_server.config import Config
from bnserve_server.observability.logs import log

T = TypeVar("T")

_RELOAD_SECONDS = 1.0


class Tokens:
    """Checks bearer tokens. It compares digests, so no timing depends on a token's own bytes."""

    def __init__(self, config: Config) -> None:
        files = config.token_file, config.read_token_file
        self._known = Reloading("tokens", files, _rights) if any(files) else None
        if self._known and not self._known.current():
            raise FailedPrecondition("the token files hold no token")

    @property
    def required(self) -> bool:
        return self._known is not None

    def presented(self, context: Any) -> bytes:
        """Return the digest of the token in a call's metadata."""
        return _presented(context.invocation_metadata()) if self._known else b""

    def check(self, digest: bytes) -> bool:
        """Return whether the token may write. Raise unless it may at least read."""
        if self._known is None:
            return True
        writable = self._known.current().get(digest)
        if writable is None:
            problem = "does not know the one that was sent" if digest else "none was sent"
            raise Unauthenticated(f"the server needs a valid token, and {problem}")
        return writable


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call without a valid token, by `refusal`'s handler, before any message is read."""

    def __init__(self, tokens: Tokens, refusal: Callable[[str, Unauthenticated], Any]) -> None:
        self._tokens, self._refusal = tokens, refusal

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        try:
            self._tokens.check(_presented(handler_call_details.invocation_metadata))
        except Unauthenticated as error:
            path = handler_call_details.method
            return handler and self._refusal(path, error.with_traceback(None))
        return handler


class Certificates:
    """The TLS credentials of gRPC and the direct channel. New files apply to new connections."""

    def __init__(self, config: Config) -> None:
        if not (config.tls_cert and config.tls_key):
            missing = "--tls-key" if config.tls_cert else "--tls-cert"
            raise InvalidArgument(f"--tls-cert and --tls-key: TLS needs both, so add {missing}")
        self._config = config
        files = config.tls_cert, config.tls_key, config.tls_client_ca
        self._files = Reloading("TLS certificate, key or client authority", files, self._parse)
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
        """Return new credentials for gRPC's next connection, or None if they are unchanged."""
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
        pairs, authority = [(pem(key), pem(cert))], client_ca and pem(client_ca)
        return context, grpc.ssl_server_certificate_configuration(pairs, authority)


class Reloading(Generic[T]):
    """A value parsed from files, and again when they change. Only at first is a bad file fatal."""

    def __init__(self, what: str, paths: Sequence[Path | None], parse: Callable[..., T]) -> None:
        self._what, self._paths, self._parse = what, paths, parse
        try:
            self._contents = self._read()
            self._value = parse(*self._contents)
        except (OSError, ValueError) as error:
            raise FailedPrecondition(f"cannot load the {what}: {error}") from None
        self._next_reload = time.monotonic() + _RELOAD_SECONDS

    def current(self) -> T:
        if time.monotonic() > self._next_reload:
            self._next_reload = time.monotonic() + _RELOAD_SECONDS
            self._reload()
        return self._value

    def _reload(self) -> None:
        try:
            if (contents := self._read()) != self._contents:
                self._contents = contents
                self._value = self._parse(*contents)
                log(logging.INFO, f"reloaded the {self._what}")
        except (OSError, ValueError) as error:
            log(logging.ERROR, f"kept the former {self._what}", cause=error)

    def _read(self) -> list[bytes | None]:
        return [Path(path).read_bytes() if path else None for path in self._paths]


def _rights(read_write: bytes | None, read_only: bytes | None) -> dict[bytes, bool]:
    """Map each token's digest to whether it may write. A token in both files is read-only."""
    files = (read_write, True), (read_only, False)
    return {_digest(token): writes for text, writes in files for token in tokens_in(text or b"")}


def _presented(metadata: Any) -> bytes:
    for key, value in metadata or ():
        if key == "authorization" and value[:7].lower() == "bearer ":
            return _digest(value[7:].strip())
    return b""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
