"""Bearer tokens and TLS certificates, from files that may be replaced while the server runs."""

import dataclasses
import functools
import hashlib
import logging
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import grpc

from bnserve_kernels.errors import FailedPrecondition, InvalidArgument, Unauthenticated
from bnserve_protos.wire.channel import pem
from bnserve_protos.wire.tokens import Line, lines_in
from bnserve_server import sizes
from bnserve_server.callers import Caller, Scope
from bnserve_server.config import Config
from bnserve_server.observability.logs import log

T = TypeVar("T")

_RELOAD_SECONDS = 1.0
_ATTRIBUTES = {
    "commonName": "CN",
    "countryName": "C",
    "domainComponent": "DC",
    "localityName": "L",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "stateOrProvinceName": "ST",
    "streetAddress": "street",
    "userId": "UID",
}
"""The short names of a subject's attributes."""


class Credentials(NamedTuple):
    """What a client has presented, on any transport."""

    digest: bytes
    """The hash of its bearer token, or empty if it sent none."""
    subject: str
    """The subject of its verified certificate, or empty if it has none."""

    @classmethod
    def of(cls, authorization: str, subject: str = "") -> "Credentials":
        """Make them from the value of an Authorization header."""
        is_bearer = authorization[:7].lower() == "bearer "
        return cls(_digest(authorization[7:].strip()) if is_bearer else b"", subject)


class _Grant(NamedTuple):
    """What one line of a token file allows."""

    caller: Caller
    is_named: bool


_OPEN = _Grant(Caller(), is_named=False)


class Tokens:
    """Turns credentials into callers. It compares digests, so no timing depends on a token."""

    def __init__(self, config: Config) -> None:
        self._files = files = config.token_file, config.read_token_file
        self._asks_certificate = config.tls_client_ca is not None
        self._known = Reloading("tokens", files, self._parse) if any(files) else None
        if self._known and not self._known.current():
            raise FailedPrecondition("the token files hold no token")

    @property
    def required(self) -> bool:
        return self._known is not None

    def reload(self) -> None:
        if self._known:
            self._known.reload()

    def presented(self, context: Any) -> Credentials:
        """Return the credentials of a gRPC call."""
        subjects = context.auth_context().get("x509_subject", ()) if self._asks_certificate else ()
        header = _authorization(context.invocation_metadata()) if self._known else ""
        return Credentials.of(header, b"".join(subjects).decode(errors="replace"))

    def check(self, credentials: Credentials) -> Caller:
        """Return the caller that has these credentials, or raise `Unauthenticated`."""
        digest, subject = credentials
        grant = self._known.current().get(digest) if self._known else _OPEN
        if grant is None:
            problem = "does not know the one that was sent" if digest else "none was sent"
            raise Unauthenticated(f"the server needs a valid token, and {problem}")
        return _renamed(grant.caller, subject) if subject and not grant.is_named else grant.caller

    def _parse(self, *contents: bytes | None) -> dict[bytes, _Grant]:
        """Map each token's digest to its grant. A token in both files has the read-only one."""
        grants: dict[bytes, _Grant] = {}
        for path, content, writable in zip(self._files, contents, (True, False), strict=True):
            try:
                grants |= _grants(Path(path or "").name, content or b"", writable)
            except ValueError as error:
                raise ValueError(f"in {path}, {error}") from None
        return grants


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call without a valid token, by `refusal`'s handler, before any message is read."""

    def __init__(self, tokens: Tokens, refusal: Callable[[str, Unauthenticated], Any]) -> None:
        self._tokens, self._refusal = tokens, refusal

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        try:
            header = _authorization(handler_call_details.invocation_metadata)
            self._tokens.check(Credentials.of(header))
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

    def reload(self) -> None:
        self._files.reload()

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
        context.num_tickets = 0
        try:
            wanted = f"a chain in {config.tls_cert} and its unencrypted key in {config.tls_key}"
            context.load_cert_chain(str(config.tls_cert), str(config.tls_key), password="")
            if client_ca is not None:
                wanted = f"an authority's certificate in {config.tls_client_ca}"
                context.load_verify_locations(str(config.tls_client_ca))
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            raise ValueError(f"expected {wanted}, as PEM: {error}") from None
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
            self.reload()
        return self._value

    def reload(self) -> None:
        try:
            if (contents := self._read()) != self._contents:
                self._contents = contents
                self._value = self._parse(*contents)
                log(logging.INFO, f"reloaded the {self._what}")
        except (OSError, ValueError) as error:
            log(logging.ERROR, f"kept the former {self._what}", cause=error)

    def _read(self) -> list[bytes | None]:
        return [Path(path).read_bytes() if path else None for path in self._paths]


def subject_of(certificate: Mapping[str, Any] | None) -> str:
    """Return the subject in what `ssl`'s `getpeercert` gives, spelt as gRPC spells it."""
    return ",".join(
        "+".join(f"{_ATTRIBUTES.get(key, key)}={_escaped(value)}" for key, value in reversed(part))
        for part in reversed((certificate or {}).get("subject", ()))
    )


def _escaped(value: str) -> str:
    """Escape a value of a distinguished name, by RFC 2253."""
    value = re.sub(r'[,+"\\<>;]|^[ #]| $', r"\\\g<0>", value)
    return "".join(chr(byte) if 32 <= byte < 127 else f"\\{byte:02X}" for byte in value.encode())


def _grants(file: str, content: bytes, writable: bool) -> dict[bytes, _Grant]:
    first: dict[str, Line] = {}
    for line in lines_in(content):
        if (earlier := first.setdefault(line.token, line)).options != line.options:
            raise ValueError(f"line {line.number} gives line {earlier.number}'s token new options")
    return {_digest(token): _grant(file, line, writable) for token, line in first.items()}


def _grant(file: str, line: Line, writable: bool) -> _Grant:
    options = line.options
    try:
        scope = Scope.of(options.get("models", "*").split(","))
        max_bytes = sizes.parse(options["max-bytes"]) if "max-bytes" in options else None
    except ValueError as error:
        raise ValueError(f"line {line.number} has bad options: {error}") from None
    name = options.get("name", f"{file}:{line.number}")
    return _Grant(Caller(name, writable, scope, max_bytes), "name" in options)


@functools.lru_cache(1024)  # A stream asks again at each frame.
def _renamed(caller: Caller, name: str) -> Caller:
    return dataclasses.replace(caller, name=name)


def _authorization(metadata: Any) -> str:
    return next((value for key, value in metadata or () if key == "authorization"), "")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
